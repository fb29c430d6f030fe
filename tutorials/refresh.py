"""Execute the tutorials, and save them with their outputs.

python tutorials/refresh.py                              # all of them
python tutorials/refresh.py tutorials/02_gans.ipynb      # some of them
"""

import argparse
import base64
import io
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from PIL import Image

FOLDER = Path(__file__).resolve().parent
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


def execute(path, folder, **variables):
    """Run a notebook in ``folder``, next to copies of the scripts, and return it with tidy outputs."""
    for script in FOLDER.glob("*.py"):
        shutil.copy(script, folder)
    notebook = nbformat.read(path, as_version=4)
    # As in an activated environment, so that a notebook finds torchrun.
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    variables["PYTHONWARNINGS"] = "ignore:IProgress not found"  # tqdm says so in a kernel without widgets.
    with tempfile.TemporaryDirectory() as sockets:
        # With no folders to search, the only kernel is ipykernel's own, in this interpreter.
        manager = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
        if os.name == "posix":  # A kernel on a TCP port warns that its messages are not encrypted.
            manager.transport, manager.ip = "ipc", os.path.join(sockets, "kernel")
        client = NotebookClient(notebook, km=manager, record_timing=False, timeout=1800)
        client.execute(cwd=str(folder), env={**os.environ, "PATH": search, **variables}, cleanup_kc=True)
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = tidy(cell.outputs)
    return notebook


def tidy(outputs):
    """Join neighbouring pieces of a stream, and keep of each line what is left on the screen."""
    joined = []
    for output in outputs:
        if output.output_type == "stream" and joined and joined[-1].get("name") == output.name:
            joined[-1].text += output.text
        else:
            joined.append(output)
    for output in joined:
        if output.output_type == "stream":
            output.text = "\n".join(map(_on_screen, output.text.split("\n")))
    return [output for output in joined if output.output_type != "stream" or output.text.strip()]


def _on_screen(line):
    if line.startswith("\r") and line.endswith("\r"):  # A bar that a picture cut off before it was cleared.
        return ""
    shown = ""
    for part in line.split("\r"):
        shown = part + shown[len(part) :]
    return shown.rstrip()


def shrink(notebook):
    """Store grey pictures with one channel in place of four, and return the notebook."""
    for cell in notebook.cells:
        for data in (output.data for output in cell.get("outputs", ()) if "image/png" in output.get("data", ())):
            picture, file = Image.open(io.BytesIO(base64.b64decode(data["image/png"]))).convert("RGB"), io.BytesIO()
            grey = picture.convert("L")
            (grey if grey.convert("RGB").tobytes() == picture.tobytes() else picture).save(file, "png", optimize=True)
            data["image/png"] = base64.b64encode(file.getvalue()).decode()
    return notebook


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("notebooks", nargs="*", type=Path, default=NOTEBOOKS)
    for path in parser.parse_args().notebooks:
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            nbformat.write(shrink(execute(path, folder, TUTORIAL_QUICK="0")), path)
        print(f"{path.name}: {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
