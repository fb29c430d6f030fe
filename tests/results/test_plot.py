import math

import pytest
from matplotlib import pyplot
from PIL import Image

import torchsteps as ts
from tests import common
from tests.results.test_report import by_hand
from tests.writers.logs import stages


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def report():
    return stages(2).run(verbose=False)


def drawn(figure):
    return {
        axes.get_title(loc="left"): {line.get_label(): tuple(map(list, line.get_data())) for line in axes.lines}
        for axes in figure.axes
    }


def test_the_stages_of_a_metric_share_a_panel_and_keep_their_colors(report):
    def curves(metric):
        return {name: (report.steps[name], report.history[name]) for name in (f"train/{metric}", f"valid/{metric}")}

    figure = report.plot()
    each = list(range(1, 9)), list(report.state_loss_map.values())
    assert list(drawn(figure).items()) == [("loss", {**curves("loss"), "per step": each}), ("batch", curves("batch"))]
    assert [[line.get_color() for line in axes.lines[:2]] for axes in figure.axes] == [["C0", "C1"]] * 2
    assert [text.get_text() for text in figure.axes[0].get_legend().texts] == ["train", "valid", "per step"]


def test_choosing_names_and_epochs(report):
    panels = drawn(report.plot("valid/batch", "loss", x="epoch"))
    assert {metric: {name: xy[0] for name, xy in lines.items()} for metric, lines in panels.items()} == {
        "batch": {"valid/batch": [0.5, 1, 1.5, 2]},
        "loss": {"train/loss": [1, 2], "valid/loss": [1, 2]},
    }


def test_a_run_with_no_steps_is_drawn_over_epochs():
    figure = (common.over([1.0, 3.0]) | ts.Epoch(2)).run(verbose=False).plot()
    assert (drawn(figure), figure.axes[0].get_xlabel()) == ({"loss": {"loss": ([1, 2], [2.0, 2.0])}}, "epoch")


def test_a_long_runs_losses_are_averaged():
    report = ts.Report(state_loss_map={1: math.nan, **{step: float(step) for step in range(2, 3001)}})
    steps, means = drawn(report.plot())["loss"]["per step (mean of 3)"]
    assert (len(steps), steps[:2], means[:2]) == (1000, [3, 6], [2.5, 5.0])


def test_the_log_scale_spares_negative_values():
    figure = by_hand(loss=[1.0, 0.01], reward=[-1.0, 1.0]).plot(log=True)
    assert [axes.get_yscale() for axes in figure.axes] == ["log", "linear"]


def test_saving_with_odd_names_and_values(tmp_path):
    report = by_hand(**{"_a/$\\nonsense$": [1.0, math.inf], "b": [math.nan], "c": [True, False]})
    report.plot(path=tmp_path / "new" / "curves.png", log=True)
    with Image.open(tmp_path / "new" / "curves.png") as image:
        assert image.size == (1980, 480)
    assert pyplot.get_fignums() == []


def test_what_cannot_be_drawn_is_refused(report):
    for call, words in [
        (lambda: report.plot("valid/los"), "Did you mean 'valid/loss'"),
        (lambda: report.plot("curves.png"), "pass path="),
        (lambda: report.plot(x="time"), "one of 'step', 'epoch'"),
        (ts.Report().plot, "no numbers to draw"),
    ]:
        with pytest.raises(ts.PipeError, match=words):
            call()
    assert pyplot.get_fignums() == []


@pytest.mark.slow
def test_a_notebook_shows_the_figure_once_and_the_report_as_a_table(monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.delenv("MPLBACKEND", raising=False)
    sources = [
        "import torchsteps as ts\nreport = ts.Report({'a': [1]}, {'a': [1]}, {'a': [0]}, {'a': 1})\nreport",
        "report.plot()",
        "report.plot()",
        "figure = report.plot()",
        "report.plot()\nreport.plot()",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    NotebookClient(notebook, timeout=200).execute()
    shown = [[output.data for output in cell.outputs if "data" in output] for cell in notebook.cells]
    assert "<table>" in shown[0][0]["text/html"]
    assert [sum("image/png" in data for data in outputs) for outputs in shown] == [0, 1, 1, 1, 2]
