"""Requests to a URL end, and those that make progress are left to finish."""

import threading

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import torchsteps as ts
from torchsteps.storage import client


class Storage(MemoryFileSystem):
    """``scripted://``, whose methods each test replaces on its own instance."""

    protocol, cachable = "scripted", False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("scripted://"))


fsspec.register_implementation("scripted", Storage)


@pytest.fixture
def connect(monkeypatch, tmp_path):
    def connect(**methods):
        for name, method in methods.items():
            monkeypatch.setattr(Storage, name, method)
        return client.Client(client.Url(f"scripted://{tmp_path.name}"))

    monkeypatch.setattr(client, "PAUSES", (0, 0))
    (tmp_path / "file").write_bytes(b"x" * 1000)
    return connect


@pytest.mark.parametrize(
    "method", ["ls", "find", "cat_file", "get_file", "put_file", "pipe_file", "cp_file", "rm_file"]
)
def test_a_request_that_gets_no_answer_ends(method, connect, monkeypatch, tmp_path):
    over = threading.Event()
    storage = connect(**{method: lambda *arguments, **options: over.wait()})
    MemoryFileSystem().pipe_file(f"/{tmp_path.name}/a", b"a")
    monkeypatch.setattr(client, "ANSWER_SECONDS", 0.02)
    requests = {
        "ls": storage.names,
        "find": lambda: storage.sizes(""),
        "cat_file": lambda: storage.read("a"),
        "get_file": lambda: storage.download("a", tmp_path / "a", 1),
        "put_file": lambda: storage.write("a", tmp_path / "file"),
        "pipe_file": lambda: storage.write("a", b"a"),
        "cp_file": lambda: storage.copy("a", "b", 1),
        "rm_file": lambda: storage.delete("a"),
    }
    with pytest.raises(ts.CheckpointError, match="TimeoutError: no answer"):
        requests[method]()
    over.set()


@pytest.mark.parametrize(("rate", "reports"), [(1, False), (10**9, True)], ids=["large", "reporting"])
def test_a_healthy_upload_may_take_longer_than_an_answer(rate, reports, connect, monkeypatch, tmp_path):
    def put_file(self, local, path, callback):
        tries.append(path)
        for _ in range(70):
            threading.Event().wait(0.01)
            if reports:
                callback.relative_update(1)

    tries, storage = [], connect(put_file=put_file)
    monkeypatch.setattr(client, "ANSWER_SECONDS", 0.5)
    monkeypatch.setattr(client, "_LEAST_RATE", rate)
    storage.write("a", tmp_path / "file")
    assert len(tries) == 1


def test_a_refusal_is_not_tried_again(connect):
    def pipe_file(self, path, value):
        tries.append(path)
        raise OSError(f"Forbidden: {path}")  # as gcsfs does

    tries = []
    with pytest.raises(ts.CheckpointError, match="Forbidden"):
        connect(pipe_file=pipe_file).write("a", b"")
    assert len(tries) == 1


def test_a_copy_that_has_only_begun_does_not_count(connect):
    storage = connect(cp_file=lambda self, source, target: self.pipe_file(target, b""))
    storage.write("a", b"abc")
    with pytest.raises(ts.CheckpointError, match="not complete"):
        storage.copy("a", "b", 3)


def test_a_query_does_not_become_part_of_a_name():
    with pytest.raises(ts.CheckpointError, match=r"query .* Leave it out"):
        ts.Report.load("memory://run?x=1")
