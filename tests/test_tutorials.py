"""The tutorials run, reach the results that they assert, and are committed with clean outputs."""

import re

import nbformat
import pytest
from nbclient.exceptions import CellExecutionError
from nbformat.v4 import new_code_cell, new_notebook, new_output

from tutorials.refresh import FOLDER, NOTEBOOKS, execute, tidy

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def test_there_are_nine():
    assert [path.name[:2] for path in NOTEBOOKS] == [f"{number:02}" for number in range(1, 10)]


@pytest.mark.slow
@pytest.mark.timeout(600)  # The language model may have to be downloaded.
@each_notebook
def test_reaches_its_result_and_leaves_nothing_behind(path, tmp_path):
    notebook = execute(path, tmp_path, TUTORIAL_QUICK="1", OMP_NUM_THREADS="1")

    assert all(cell.execution_count for cell in code_cells(notebook))
    assert {file.name for file in tmp_path.iterdir()} == {script.name for script in FOLDER.glob("*.py")}


@each_notebook
def test_is_committed_with_clean_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    outputs = [output for cell in cells for output in cell.outputs]
    texts = [output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs]

    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1)), "run tutorials/refresh.py"
    assert re.search(r"^\s*assert ", cells[-1].source, re.MULTILINE), "a tutorial ends by checking its result"
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    assert not [text for text in texts if re.search(r"[\r\x1b]|%\s?\||Warning|(?<![\w.])/\w+/\w", text)]
    assert path.stat().st_size < 500_000


@pytest.mark.slow
def test_a_failed_check_fails_the_notebook(tmp_path):
    nbformat.write(new_notebook(cells=[new_code_cell("assert 1 > 2, 'not reached'")]), tmp_path / "short.ipynb")

    with pytest.raises(CellExecutionError, match="not reached"):
        execute(tmp_path / "short.ipynb", tmp_path)


def test_tidy_keeps_what_is_left_on_the_screen():
    picture = new_output("display_data", data={"image/png": ""})
    bar, blank = "\rtrain 50% |##  |\r", f"\r{'':16}\r"
    pieces = [bar, blank + "epoch 1", "\n", bar, blank, "epoch 2\n", bar]
    outputs = [new_output("stream", text=text) for text in pieces] + [picture, new_output("stream", text=bar + blank)]

    assert tidy(outputs) == [new_output("stream", text="epoch 1\nepoch 2\n"), picture]
