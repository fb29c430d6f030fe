"""Writers in a script that has opened a tracker's run itself, or that an agent has started."""

import pytest
import wandb

import torchsteps as ts
from tests.common import Kit, quiet
from tests.writers import logs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning")]


@pytest.fixture
def clean(folder, monkeypatch):
    """W&B reads the environment once, when it is first used."""
    monkeypatch.setenv("WANDB_DIR", str(folder))
    wandb.teardown()
    yield
    wandb.teardown()


@pytest.fixture
def sweep(clean, folder, monkeypatch):
    (folder / "trial.yaml").write_text("wandb_version: 1\nlr:\n  value: 0.5\n")
    for name, value in {"SWEEP_ID": "sweep1", "RUN_ID": "trial1", "SWEEP_PARAM_PATH": folder / "trial.yaml"}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))


def curves(folder):
    found = {}
    for row in logs.rows("WandB", folder):
        for name in (name for name in row if name.startswith(("train/", "valid/"))):
            found.setdefault(name, []).append((row["torchsteps/step"], row[name]))
    return found


def own_rows(folder):
    return [(row["record"], row["own"]) for row in logs.rows("WandB", folder) if "own" in row]


def ids(folder):
    return {path.stem.removeprefix("run-") for path in folder.glob("wandb/offline-run-*/*.wandb")}


def test_it_joins_a_trial_keeps_its_config_and_leaves_it_open(sweep, folder):
    with wandb.init() as run:
        report = quiet(logs.stages(2) | ts.writers.WandB("other", hyperparameters={"lr": 0.1, "width": 4}))
        assert wandb.run is run and dict(run.config) == {"lr": 0.5, "width": 4}
        assert run.summary["valid/loss"] == report.last["valid/loss"]
        run.log({"own": 1})
    assert ids(folder) == {"trial1"} and curves(folder) == logs.curves(report) and len(own_rows(folder)) == 1
    defined = [record["metric"] for record in logs.wandb_records(folder) if record["type"] == "metric"]
    assert "*" not in str(defined) and "train/loss" in str(defined)


@pytest.mark.parametrize("goes_first", [True, False])
@pytest.mark.parametrize("clock", ["epoch", "step", None])
def test_the_script_keeps_its_own_steps(clean, folder, clock, goes_first):
    def own(record):
        wandb.log({"own": record.epoch, "epoch": -1}, step=clock and getattr(record, clock))

    kit = Kit()
    with wandb.init():
        ops = [own, ts.writers.WandB()][:: 1 if goes_first else -1]
        report = quiet(ts.pipe({"train": kit.train()}, ts.Epoch(3), *ops))
        wandb.log({"after": 1}, step={"epoch": 2, "step": 18, None: None}[clock])
    assert own_rows(folder) == list(zip([6, 12, 18] if clock == "step" else [0, 1, 2], range(3), strict=True))
    assert curves(folder) == logs.curves(report) and logs.rows("WandB", folder)[-1]["after"] == 1
    assert {row["epoch"] for row in logs.rows("WandB", folder) if "own" in row} == {-1}


def test_a_second_pipe_and_a_longer_run_add_to_it(clean, folder):
    kit = Kit()
    with wandb.init():
        first = {"train": kit.train()} | ts.Epoch(1) | ts.writers.WandB()
        quiet(first)
        tested = quiet({"valid": kit.valid()} | ts.Epoch(1) | ts.writers.WandB())
        trained = quiet(first, epochs=3)
    assert curves(folder) == logs.curves(trained) | logs.curves(tested)


@pytest.mark.parametrize("second", ["first", "second"])
def test_a_resume_gives_the_open_run_what_it_lacks(clean, folder, second):
    def start(name, epochs):
        with wandb.init(id=name, dir=folder / name, resume="allow"):
            return quiet(logs.stages(epochs) | ts.writers.WandB() | ts.Checkpoint("run"))

    start("first", 1)
    report = start(second, 2)
    assert curves(folder / second) == logs.curves(report)


def test_under_an_agent_it_opens_the_trial_itself(sweep, folder, capfd):
    run = logs.stages(1) | ts.writers.WandB("other", hyperparameters={"lr": 0.1})
    quiet(run)
    report = quiet(run, epochs=2)
    assert wandb.run is None and ids(folder) == {"trial1"} and curves(folder) == logs.curves(report)
    configs = [record["run"]["config"] for record in logs.wandb_records(folder) if record["type"] == "run"]
    assert "0.5" in str(configs[0]) and "Ignoring" not in capfd.readouterr().err


def test_a_writer_for_another_project_has_a_run_of_its_own(clean, folder):
    with wandb.init(project="mine"):
        report = quiet(logs.stages(1) | logs.writer("WandB", folder / "apart"))
    assert logs.agrees("WandB", folder / "apart", report) and not logs.rows("WandB", folder)


@pytest.mark.parametrize("is_active", [True, False])
def test_an_mlflow_run_of_the_script_becomes_the_parent(database, folder, monkeypatch, is_active):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", logs.mlflow_uri(folder))
    parent = mlflow.MlflowClient().create_run("0").info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", parent)
    if is_active:
        mlflow.start_run()
    try:
        report = quiet(logs.stages(1) | ts.writers.MLflow("test"))
        client, (run,) = logs.mlflow_runs(folder)
        assert client.get_run(parent).info.status == "RUNNING"
    finally:
        mlflow.end_run()
    assert logs.agrees("MLflow", folder, report) and run.data.tags["mlflow.parentRunId"] == parent
