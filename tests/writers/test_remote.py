"""A tracker's server never holds up training. The tests wait for events, and time nothing."""

import random
import socket
import threading

import pytest

import torchsteps as ts
from tests.forking import alone
from tests.writers import logs
from torchsteps.writers import sender
from torchsteps.writers.writer import reads_only_its_entry


class Slow(ts.writers.Writer):
    """Its server answers once the training is over."""

    def __init__(self):
        super().__init__()
        self.indices, self.answers = [], threading.Event()
        self.shared = lambda: self  # The thread has a copy.

    def has_server(self):
        return True

    def open(self):
        assert self.shared().answers.wait(60)
        random.random()  # As a client does between its tries.
        return len(self.shared().indices)

    @reads_only_its_entry
    def write(self, entry):
        self.shared().indices.append((entry.index, entry.scalars))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("most_waiting", [1000, 5])
def test_training_goes_on_and_the_log_is_completed_later(most_waiting, monkeypatch):
    def draw(record):
        if record.epoch == 2:
            writer.answers.set()
        return {"drawn": random.random()}

    monkeypatch.setattr(sender, "_MOST_WAITING", most_waiting)
    writer = Slow()
    report = (logs.stages(3) | draw | writer).run(verbose=False)
    assert [index for index, _ in writer.indices] == [*range(21)]
    assert [values["drawn"] for _, values in writer.indices] == report.history["drawn"]
    assert report.history == (logs.stages(3) | draw).run(verbose=False).history


def silent_server():
    """Returns whether a request had come and was still unanswered when the training ended, and the warnings."""
    import warnings

    def wait_for_a_request(record):
        if not held:
            held.append(server.accept()[0])

    sender._LAST_SECONDS, held = 0.2, []
    with socket.create_server(("127.0.0.1", 0)) as server, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        writer = ts.writers.MLflow("test", tracking_uri=f"http://127.0.0.1:{server.getsockname()[1]}")
        report = (logs.stages(3) | writer | wait_for_a_request).run(verbose=False)
    return report.history, [str(warning.message) for warning in caught if warning.category is UserWarning]


@pytest.mark.slow
def test_an_mlflow_server_that_never_answers():
    history, (warning,) = alone(silent_server)
    assert history == logs.stages(3).run(verbose=False).history and "does not answer" in warning
