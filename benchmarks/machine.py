"""The hardware and versions that figures come from, and this process's memory."""

import os
import platform
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

_PACKAGES = "torchsteps torch torchmetrics pytorch-ignite torchtnt accelerate lightning jax optax transformers"


def describe():
    versions = {"Python": platform.python_version()}
    for package in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "processor": _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "memory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "system": f"{platform.system()} {platform.machine()}",
        "load": os.getloadavg()[0],
        "versions": versions,
    }


def sentence(machine):
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"{machine['processor']}, {machine['cores']} cores, {machine['memory'] / 2**30:.0f} GiB, {machine['system']}; "
        f"on {machine.get('device', 'the CPU')}, with one thread a process. {versions}."
    )


def peak_bytes():
    # On Linux, getrusage also counts the parent that this process was forked from.
    if field := _field("/proc/self/status", "VmHWM"):
        return int(field.split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def resident_bytes():
    field = _field("/proc/self/status", "VmRSS")
    return int(field.split()[0]) * 1024 if field else peak_bytes()


def _field(path, name):
    with suppress(OSError):
        for line in Path(path).read_text().splitlines():
            if line.startswith(name):
                return line.partition(":")[2].strip()
    return None
