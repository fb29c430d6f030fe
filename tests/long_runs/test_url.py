"""A URL as the folder, with s3fs and a server of our own. The runs have processes of their own, as on new machines."""

import contextlib
import io
import json
import os
import signal
import tempfile
import threading
import warnings

import pytest

import torchsteps as ts
from tests.forking import alone, on_ranks
from tests.long_runs.kit import build, diverging, go, weights
from tests.resuming import StopAt, network, outcome, unbroken
from torchsteps.__main__ import main
from torchsteps.storage import client
from torchsteps.storage.url_store import UrlStore

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]


@pytest.fixture(scope="module")
def started():
    import boto3

    from tests.long_runs.s3 import Server

    server = Server()
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}
    server.client = boto3.client("s3", endpoint_url=server.variables["AWS_ENDPOINT_URL"], **keys)
    server.client.create_bucket(Bucket="runs")
    yield server
    server.close()


@pytest.fixture
def server(started, tmp_path):
    started.rule, started.scratch = lambda method, path: None, tmp_path
    return started


def there(variables, scratch, function, *arguments):
    os.environ.update(variables)
    tempfile.tempdir, client.PAUSES = str(scratch), (0.01,) * 4
    warnings.filterwarnings("error", category=UserWarning)
    return function(*arguments)


def call(server, function, *arguments, ranks=1):
    results = on_ranks(ranks, there, server.variables, server.scratch, function, *arguments)
    return results if ranks > 1 else results[0]


def names(server, run):
    found = server.client.list_objects_v2(Bucket="runs", Prefix=f"{run}/").get("Contents", [])
    return [item["Key"].removeprefix(f"{run}/") for item in found]


def train(url, stop=None, options=None):
    if path := os.environ.get("TELL_PID"):
        with open(path, "w") as file:
            file.write(str(os.getpid()))
    run, model = build()
    report = go(run | StopAt(stop) | ts.Checkpoint(url, **{"every": 4, **(options or {})}))
    return outcome(report, model), report.resumed_from


def a_whole_life(url):
    expected, options = unbroken(build)[0], {"best": "valid/loss", "keep_every": 5}
    train(url, 6, options)
    assert train(url, None, options) == (expected, f"{url}/checkpoint-000003-step-6")
    assert [weights(ts.load(url, network()))] == expected["weights"] and ts.Report.load(url).history == expected[
        "history"
    ]
    assert train(f"{url}-b", None, {"start_from": f"{url}/checkpoint-000002-step-5"})[0] == expected
    assert len((build()[0] | ts.Checkpoint(url)).seek(7)) == 2
    with contextlib.redirect_stdout(io.StringIO()) as text:
        main(["show", url, "--json"])
    train(f"{url}-b", 2, {"resume": False})
    return json.loads(text.getvalue())


def test_a_url_serves_as_a_folder(server):
    shown = call(server, a_whole_life, "s3://runs/life")
    assert isinstance(shown, dict), shown
    assert shown["state"] == "finished" and len(shown["starts"]) == 2
    assert {x["health"] for x in shown["checkpoints"]} == {"sizes ok"}
    kept = {name.partition("/")[0] for name in names(server, "life") if "/" in name}
    assert kept == {x["name"] for x in shown["checkpoints"]} and "checkpoint-000001-step-4" not in kept
    assert sum(name.startswith("earlier-run-1/") and "manifest" in name for name in names(server, "life-b")) == 2
    assert not list(server.scratch.glob("torchsteps-*"))


def test_a_kill_in_mid_upload_loses_nothing(server):
    def kill(method, path):
        if method == "PUT" and path.endswith("step-8/train.module.safetensors"):
            os.kill(int((server.scratch / "pid").read_text()), signal.SIGKILL)
            return "400 Cut"

    server.rule = kill
    variables = {**server.variables, "TELL_PID": str(server.scratch / "pid")}
    assert alone(there, variables, server.scratch, train, "s3://runs/kill") == "exit status -9"
    assert [name for name in names(server, "kill") if "step-8/" in name] == ["checkpoint-000003-step-8/state.pt"]
    server.rule = lambda method, path: None
    assert call(server, train, "s3://runs/kill") == (unbroken(build)[0], "s3://runs/kill/checkpoint-000002-step-6")
    assert not [name for name in names(server, "kill") if "step-8" in name or "partial" in name]


def impatient(url):
    client.ANSWER_SECONDS = 2
    return train(url)


def test_an_upload_that_gets_no_answer_is_made_again(server):
    def stall(method, path):
        if method == "PUT" and path.endswith("step-4/state.pt") and not stalled:
            stalled.append(path)
            over.wait()
            return "400 Late"

    stalled, over, server.rule = [], threading.Event(), stall
    found = call(server, impatient, "s3://runs/stall")
    over.set()
    assert stalled and found[0] == unbroken(build)[0]


def test_uploads_are_tried_again_and_a_lasting_failure_is_raised(server):
    def refuse(times, part):
        seen = []
        return lambda method, path: (
            method == "PUT" and part in path and (seen.append(path) or seen.count(path) <= times) and "400 Flaky"
        )

    server.rule = refuse(2, "step-")
    assert call(server, train, "s3://runs/flaky")[0] == unbroken(build)[0]
    server.rule = refuse(99, "step-6")
    said = str(call(server, train, "s3://runs/down"))
    assert "could not be written to s3://runs/down" in said and "step-4 is the newest one there" in said
    assert "Check the URL" in str(call(server, train, "s3://no-such-bucket/run"))


def taken_over(url):
    def start_another(record):
        UrlStore(client.Url(url)).lock()

    go(build()[0] | start_another | ts.Checkpoint(url))


def test_a_run_stops_when_another_has_taken_its_url(server):
    assert "has taken it over" in str(call(server, taken_over, "s3://runs/two"))


def on_two(url):
    def recover(folder, stop=None):
        run, model = diverging()
        return outcome(go(run | StopAt(stop) | ts.Recover(patience=2) | ts.Checkpoint(folder, every=3)), model)

    expected = unbroken(build)[0]
    train(url, 6)
    branched = train(f"{url}-b", None, {"start_from": url})[0]
    recover(f"{url}-c", 5)
    return train(url)[0] == branched == expected, len(recover(f"{url}-c")["losses"])


def test_two_ranks_need_no_disk_in_common(server):
    assert call(server, on_two, "s3://runs/ranks", ranks=2) == [(True, 18)] * 2


def in_memory():
    import fsspec

    for url in ("memory://run1", "memory://run[1]"):
        train(url, 7, {"keep": 9})
    train("memory://run[1]", None, {"keep": 1})
    return [sum("checkpoint" in name for name in fsspec.filesystem("memory").ls(x, False)) for x in ("run1", "run[1]")]


def test_a_bracket_in_a_url_is_no_pattern():
    assert alone(in_memory) == [2, 1]
