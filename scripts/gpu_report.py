"""Run the device tests and the benchmark on the accelerator, and write one report. scripts/gpu calls this.

The exit status is 1 if a test failed or a contestant reached another result, and 2 if there is no accelerator.
"""

import argparse
import io
import os
import shutil
import subprocess
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))


def main():
    parser = argparse.ArgumentParser("scripts/gpu", description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "runs" / "gpu-report.md", help="where it goes")
    parser.add_argument("--quick", action="store_true", help="a tiny benchmark, to see that everything runs")
    parser.add_argument("--check", action="store_true", help="only look for an accelerator")
    options = parser.parse_args()
    if not torch.accelerator.is_available():
        parser.exit(
            2,
            f"torch {torch.__version__} finds no GPU, so nothing was run. If this machine has one, check its driver, "
            "and choose a build of torch that fits it with TORCH or TORCH_INDEX: see docs/contributing.md.\n",
        )
    if options.check:
        return 0
    options.report.parent.mkdir(parents=True, exist_ok=True)
    parts, failed = ["# torchsteps on a GPU"], False
    for section in (_machine, _tests, _benchmark):
        try:
            text, passed = section(options)
        except Exception:  # That is worth reporting too.
            text, passed = f"## An error\n\n```\n{traceback.format_exc()}```", False
        print(f"{text}\n", flush=True)
        parts.append(text)
        failed |= not passed
        options.report.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    print(f"{'Something FAILED' if failed else 'All passed'}. The report is in {options.report}.")
    return int(failed)


def _machine(options):
    from benchmarks import device, machine

    lines = [machine.sentence({**machine.describe(), "device": device.describe(device.accelerator())})]
    facts = {
        "Commit": _answer("git", "describe", "--always", "--dirty"),
        "CUDA": torch.version.cuda,
        "ROCm": torch.version.hip,
        "GPUs, with memory and driver": _answer(
            "nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"
        ),
    }
    lines += [f"{name}: {value}." for name, value in facts.items() if value]
    return "\n\n".join(["## Machine", " ".join(lines)]), True


def _answer(*command):
    if not shutil.which(command[0]):
        return ""
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return "" if done.returncode else "; ".join(done.stdout.splitlines())


def _tests(options):
    from tests.devices.test_devices import TESTS

    kind = torch.accelerator.current_accelerator().type
    suites = [(TESTS, {"TORCHSTEPS_DEVICE": kind})] + [(["tests/test_cuda.py"], {})] * (kind == "cuda")
    parts, passed = ["## Tests"], True
    for files, variables in suites:
        shown = " ".join([*(f"{name}={value}" for name, value in variables.items()), "pytest", *files])
        print(f"Running {shown}", flush=True)
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfEs", "--disable-warnings", *files]
        done = subprocess.run(
            command, cwd=ROOT, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        parts += [f"`{shown}`: {'FAILED' if done.returncode else 'passed'}", f"```\n{done.stdout.strip()}\n```"]
        passed &= not done.returncode
    return "\n\n".join(parts), passed


def _benchmark(options):
    from benchmarks.__main__ import main as benchmark

    print("Running the benchmark", flush=True)
    with redirect_stdout(io.StringIO()) as text:
        status = benchmark(["device", *["--quick"] * options.quick, f"--json={options.report.with_suffix('.json')}"])
    return f"## Benchmark\n\n{text.getvalue().strip()}", not status


if __name__ == "__main__":
    sys.exit(main())
