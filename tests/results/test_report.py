import math
import subprocess
import sys

import pytest
import torch

import torchsteps as ts
from tests.writers.logs import stages


def by_hand(**history):
    steps = {name: list(range(1, len(values) + 1)) for name, values in history.items()}
    epochs = {name: list(range(len(values))) for name, values in history.items()}
    return ts.Report(history, steps, epochs, {name: values[-1] for name, values in history.items()})


def test_it_prints_as_a_table():
    report = by_hand(loss=[math.nan, 2.0, 0.5, 1.0], hits=[3, 12])
    report.last.update({"image": torch.zeros(3, 2, 2), "a\nb": "x" * 50})
    report.seed, report.stop_reason, report.state_loss_map = 0, "enough", {1: 0.5}
    assert str(report).splitlines() == [
        "Report: 4 epochs, 1 step, seed 0, stopped: enough",
        "name                                       last     min     max  values",
        "loss                                     1.0000  0.5000  2.0000       4",
        "hits                                         12       3      12       2",
        "image                           tensor(3, 2, 2)",
        "a\\nb   xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx...",
    ]
    assert repr(ts.Report()) == "Report: empty"


def test_names_and_text_stay_text_in_html():
    report = by_hand(**{"<script>": [1.0]})
    report.last["note"], report.stop_reason, report.profile = "<img>", "<b>", {"<i>": 1.0}
    page = report._repr_html_()
    for tag in "script", "img", "b", "i":
        assert f"<{tag}>" not in page and f"&lt;{tag}&gt;" in page
    assert page.count("<tr>") == 3


def test_the_profile_is_shown_if_there_is_one():
    report = stages(1).run(verbose=False, profile=True)
    assert str(report).endswith(str(report.profile))
    assert "train/backward" in report._repr_html_()
    assert "seconds" not in stages(1).run(verbose=False)._repr_html_()


def test_to_pandas_has_every_value_at_its_step():
    report = stages(2).run(verbose=False)
    table = report.to_pandas()
    assert table["step"].tolist() == [1, 2, 3, 4, 4, 5, 6, 7, 8, 8]
    for name, values in report.history.items():
        rows = table.dropna(subset=name)
        assert (rows[name].tolist(), rows["step"].tolist()) == (values, report.steps[name])
        assert rows["epoch"].tolist() == report.epochs[name]


def test_to_pandas_with_a_value_named_step_and_with_nothing():
    assert by_hand(step=[7]).to_pandas().to_dict("list") == {"epoch": [0], "step": [1], "step_": [7]}
    assert ts.Report().to_pandas().shape == (0, 2)


@pytest.mark.parametrize("stops", [False, True])
def test_load_gives_the_report_that_the_run_returned(tmp_path, stops):
    class Stop(ts.Op):
        def forward(self, record):
            if stops and record.step == 6:
                self.context.stop("enough")
            return {"note": "words"}

    report = (stages(3) | Stop() | ts.Checkpoint(tmp_path)).run(verbose=False)
    assert report.stop_reason == ("enough" if stops else None)
    assert ts.Report.load(tmp_path) == ts.Report.load(str(tmp_path)) == report


def test_load_from_a_folder_with_no_checkpoint(tmp_path):
    with pytest.raises(ts.CheckpointError, match="nowhere"):
        ts.Report.load(tmp_path / "nowhere")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("module", "method", "extra"), [("pandas", "to_pandas", "pandas"), ("matplotlib", "plot", "plot")]
)
def test_a_missing_extra_names_the_command(monkeypatch, module, method, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install .*\[{extra}\]"):
        getattr(by_hand(loss=[1.0]), method)()


@pytest.mark.slow
def test_importing_loads_no_tracker_and_nothing_that_draws():
    loaded = subprocess.check_output([sys.executable, "-c", "import sys, torchsteps; print(*sys.modules)"], text=True)
    assert not {"PIL", "matplotlib", "mlflow", "pandas", "tensorboard", "wandb"} & set(loaded.split())
