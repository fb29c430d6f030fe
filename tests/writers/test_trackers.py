"""What is special to TensorBoard, MLflow and W&B."""

import shutil

import pytest
import torch

import torchsteps as ts
from tests.writers import logs

pytestmark = pytest.mark.filterwarnings("error:.* failed", "error:.* leaves out")


def test_tensorboard_keeps_two_runs_of_one_folder_apart(folder):
    first = (logs.stages(1) | logs.writer("TensorBoard", folder)).run(verbose=False)
    second = logs.stages(2) | logs.writer("TensorBoard", folder)
    second.run(verbose=False)
    second.run(epochs=3, verbose=False)
    assert logs.agrees("TensorBoard", folder, first)
    (inner,) = [path for path in (folder / "board").iterdir() if path.is_dir()]
    assert [event.step for event in logs.tensorboard(inner).Scalars("valid/loss")] == [4, 8, 12]


@pytest.mark.parametrize("cut", [1, 10, 300, 10**6])
def test_tensorboard_mends_a_torn_file(folder, cut):
    run = logs.stages(1) | logs.writer("TensorBoard", folder)
    run.run(verbose=False)
    (path,) = (folder / "board").iterdir()
    path.write_bytes(path.read_bytes()[:-cut])
    assert logs.agrees("TensorBoard", folder, run.run(epochs=2, verbose=False))


def test_a_tensorboard_that_is_running_forgets_what_was_rolled_back(folder):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    with pytest.raises(ZeroDivisionError):
        pipe = logs.stages(2) | logs.writer("TensorBoard", folder) | (lambda record: 1 / (record.index - 9))
        (pipe | ts.Checkpoint("run")).run(verbose=False)
    board = EventAccumulator("board").Reload()
    (logs.stages(2) | logs.writer("TensorBoard", folder) | ts.Checkpoint("run")).run(verbose=False)
    assert [event.step for event in board.Reload().Tensors("train/batch")] == list(range(1, 9))


def test_tensorboard_gets_the_hyperparameters_once(folder):
    from tensorboard.plugins.hparams import metadata

    run = logs.stages(1) | logs.writer(
        "TensorBoard", folder, hyperparameters={"lr": 0.1, "on": True, "seed": 2**60 + 1}
    )
    run.run(verbose=False)
    run.run(epochs=2, verbose=False)
    board, tag = logs.tensorboard(folder / "board"), metadata.SESSION_START_INFO_TAG
    stored = metadata.parse_session_start_info_plugin_data(board.SummaryMetadata(tag).plugin_data.content).hparams
    assert (stored["lr"].number_value, stored["on"].bool_value) == (0.1, True)
    assert stored["seed"].string_value == str(2**60 + 1)
    assert len(board.Tensors(tag)) == 1


@pytest.mark.slow
@pytest.mark.usefixtures("database")
class TestMLflow:
    def test_parameters_tags_and_status(self, folder):
        def run(epochs, *ops):
            options = {"name": "mine", "tags": {"team": 7}, "hyperparameters": {"epochs": epochs, "net": {"width": 4}}}
            ts.pipe(logs.stages(epochs), logs.writer("MLflow", folder, **options), *ops, ts.Checkpoint("run")).run(
                verbose=False
            )

        with pytest.raises(ZeroDivisionError):
            run(1, lambda record: 1 / 0)
        assert [stored.info.status for stored in logs.mlflow_runs(folder)[1]] == ["FAILED"]
        run(2)
        (stored,) = logs.mlflow_runs(folder)[1]
        assert (stored.info.run_name, stored.info.status) == ("mine", "FINISHED")
        assert stored.data.params == {"epochs": "1", "net/width": "4"}
        assert (stored.data.tags["team"], stored.data.tags["resumed/epochs"]) == ("7", "2")

    def test_a_fresh_run_is_another_run(self, folder):
        for _ in range(2):
            (logs.stages(1) | logs.writer("MLflow", folder)).run(verbose=False)
        client, runs = logs.mlflow_runs(folder)
        assert [len(client.get_metric_history(run.info.run_id, "valid/loss")) for run in runs] == [1, 1]

    def test_any_name_is_taken_and_equal_values_of_one_step_are_all_kept(self, folder):
        names = ["top@1", "top#1", "../up", "/a//b/", "x" * 300, "."]
        values = {**dict.fromkeys(names, 1.0), "../../text": "words"}
        (logs.stages(1) | (lambda record: values) | logs.writer("MLflow", folder)).run(verbose=False)
        found = [pairs for name, pairs in logs.read("MLflow", folder).items() if name[:5] not in ("train", "valid")]
        assert found == [[(step, 1.0) for step in (1, 2, 3, 4, 4, 4, 4)]] * len(names)
        assert len(list(folder.glob("mlruns/*/*/artifacts/texts/**/*.txt"))) == 7

    def test_more_values_than_one_request_takes(self, folder):
        many = {f"n{number}": number for number in range(1100)}
        writer = logs.writer("MLflow", folder, hyperparameters=dict(list(many.items())[:150]))
        (logs.stages(1) | (lambda record: many if record.ends_epoch else None) | writer).run(verbose=False)
        (run,) = logs.mlflow_runs(folder)[1]
        assert (len(run.data.metrics), len(run.data.params)) == (1104, 150)

    def test_metrics_that_did_not_follow_their_tag_are_sent_again(self, folder):
        import sqlite3

        run = logs.stages(1) | logs.writer("MLflow", folder)
        run.run(verbose=False)
        with sqlite3.connect("mlflow.db") as connection:
            connection.execute("create trigger full before insert on metrics begin select raise(fail, 'full'); end")
            with pytest.warns(UserWarning, match="MLflow.* failed"):
                run.run(epochs=2, verbose=False)
            connection.execute("drop trigger full")
        connection.close()
        assert logs.agrees("MLflow", folder, run.run(epochs=3, verbose=False))


@pytest.mark.slow
class TestWandB:
    def test_config_options_and_escaped_text(self, folder):
        writer = logs.writer("WandB", folder, hyperparameters=logs.HYPERPARAMETERS, name="mine", group="folds")
        (logs.stages(1) | (lambda record: {"<i>": "<b>"} if record.ends_epoch else None) | writer).run(verbose=False)
        run = next(record["run"] for record in logs.wandb_records(folder) if record["type"] == "run")
        assert (run["display_name"], run["run_group"], run["config"]["update"]["net/width"]) == ("mine", "folds", 4)
        (page,) = folder.glob("wandb/offline-run-*/files/media/html/*")
        assert "<pre>&lt;b&gt;</pre>" in page.read_text()

    @pytest.mark.parametrize("damage", [lambda data: data[: len(data) * 7 // 10], lambda data: bytes(len(data))])
    def test_a_damaged_file_counts_as_far_as_wandb_can_read_it(self, folder, damage):
        wide = {f"name{number}": number for number in range(100)}  # The rows then fill most of the file.
        run = logs.stages(2) | (lambda record: wide) | logs.writer("WandB", folder)
        run.run(verbose=False)
        (path,) = folder.glob("wandb/offline-run-*/*.wandb")
        path.write_bytes(damage(path.read_bytes()))
        assert len(logs.rows("WandB", folder)) < 14
        assert logs.agrees("WandB", folder, run.run(epochs=3, verbose=False))

    def test_records_with_no_numbers_come_back_from_the_journal(self, folder):
        class Show(ts.steps.Eval):
            def forward(self, module, batch):
                self.context.log("spread", torch.arange(batch))

        def snatch(record):
            if record.ends_epoch and record.epoch == 0:
                shutil.copy(next(folder.glob("wandb/torchsteps-*")), folder)

        run = Show() | ts.Iteration(None, [2, 3]) | ts.Epoch(1) | logs.writer("WandB", folder) | snatch
        run.run(verbose=False)
        # As a kill leaves it: W&B's buffer is lost, and the journal is still there.
        next(folder.glob("wandb/offline-run-*/*.wandb")).unlink()
        shutil.move(next(folder.glob("torchsteps-*")), folder / "wandb")
        run.run(epochs=2, verbose=False)
        items = [record["history"]["item"] for record in logs.wandb_records(folder) if record["type"] == "history"]
        assert [(item["_step"], sum(item["spread.values"])) for item in items] == [(0, 2), (1, 3), (3, 2), (4, 3)]

    def test_disabled_writes_nothing(self, folder):
        (logs.stages(1) | logs.add_media | ts.writers.WandB(mode="disabled")).run(verbose=False)
        assert list(folder.iterdir()) == []
