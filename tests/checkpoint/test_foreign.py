"""Someone else's checkpoint is only data: it makes us write nothing elsewhere, and call nothing."""

import collections
import enum
import hashlib
import json
import os
import pickle
import random
import shutil
from pathlib import Path, PurePosixPath, PureWindowsPath

import fsspec
import pytest
import torch
from torch.distributed.checkpoint import BytesStorageMetadata

import torchsteps as ts
from tests.common import quiet
from tests.resuming import network, outcome, simple, unbroken
from torchsteps.storage.manifest import is_file_name

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CALLS = []


def mark():
    CALLS.append("called")


class Marker:
    def __reduce__(self):
        return mark, ()


@pytest.fixture(autouse=True)
def nothing_is_called():
    CALLS.clear()
    yield
    assert CALLS == []


def train(folder, epochs, **options):
    run, model = simple(epochs=epochs)
    return outcome(quiet(run | ts.Checkpoint(folder, **options)), model)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("original"), 1)
    return folder


@pytest.fixture
def gift(original, tmp_path):
    """The one checkpoint of a run."""
    return max(shutil.copytree(original, tmp_path / "theirs/run").glob("checkpoint-*"))


def forge(checkpoint, files=(), **changes):
    """Give it a manifest with right checksums, as anyone can."""
    manifest = json.loads((checkpoint / "manifest.json").read_text()) | changes
    for name in (*manifest["files"], *files):
        content = (checkpoint / name).read_bytes() if (checkpoint / name).is_file() else b""
        manifest["files"][name] = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    del manifest["sha256"]
    manifest["sha256"] = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


def assert_refused(checkpoint, tmp_path, words):
    ways = (
        lambda: train(tmp_path / "mine/branch", 2, start_from=checkpoint.parent),
        lambda: train(checkpoint.parent, 2),
        lambda: (simple()[0] | ts.Checkpoint(checkpoint.parent)).seek(7),
        lambda: ts.Report.load(checkpoint.parent),
    )
    for way in ways:
        with pytest.raises(ts.CheckpointError, match=words):
            way()


@pytest.mark.parametrize("name", ["../../notes.txt", "history/../../../notes.txt", "..\\..\\notes.txt", "absolute"])
def test_a_manifest_names_no_file_outside_its_checkpoint(name, gift, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "theirs/notes.txt").write_text("their notes")
    (notes := tmp_path / "mine/notes.txt").write_text("my notes")
    forge(gift, [str(notes) if name == "absolute" else name])
    assert_refused(gift, tmp_path, "no name of a file inside")
    assert notes.read_text() == "my notes"


def test_no_name_that_passes_leaves_the_folder_on_any_system():
    generator, passed = random.Random(0), 0
    for _ in range(20_000):
        parts = generator.choices(["a", ".", "..", "/", "\\", "C:", "history", "shards/", " ", "\n", "\0", "~"], k=4)
        if is_file_name(name := "".join(parts)):
            passed += 1
            for path in (PurePosixPath(name), PureWindowsPath(name)):
                assert not path.anchor and path.as_posix() == name and all(part.strip(". ") for part in path.parts)
    assert passed > 100


def test_a_url_is_held_to_the_same_rule(gift, tmp_path):
    forge(gift, ["../../notes.txt"])
    fsspec.filesystem("memory").put(str(gift.parent), f"/{tmp_path.name}", recursive=True)
    with pytest.raises(ts.CheckpointError, match="no name of a file inside"):
        train(tmp_path / "branch", 2, start_from=f"memory://{tmp_path.name}")


def test_weights_come_only_from_listed_files(gift):
    shutil.copy(gift / "module.safetensors", gift.parent)
    forge(gift, modules={"module": {"file": "../module.safetensors", "same_as": {}, "in_state": False}})
    with pytest.raises(ts.CheckpointError, match="not among its files"):
        ts.load(gift, network())


@pytest.mark.parametrize("in_manifest", [False, True])
def test_a_run_id_is_no_path(in_manifest, gift, tmp_path):
    state = torch.load(gift / "state.pt")
    state["run"]["run_id"] = "/../../x"
    torch.save(state, gift / "state.pt")
    forge(gift, **({"run_id": "/../../x"} if in_manifest else {}))
    assert_refused(gift, tmp_path, "no valid 'run_id'" if in_manifest else "belongs to another run")


def test_a_state_file_with_a_pickle_is_refused(gift, tmp_path):
    torch.save(torch.load(gift / "state.pt") | {"x": Marker()}, gift / "state.pt")
    forge(gift)
    assert_refused(gift, tmp_path, "more than plain data")


@pytest.mark.parametrize("name", ["manifest.json", "state.pt"])
def test_a_pipe_in_place_of_a_file_is_not_read(name, gift):
    (gift / name).unlink()
    os.mkfifo(gift / name)
    with pytest.raises(ts.CheckpointError, match="damaged"):
        ts.load(gift, network())


def test_a_resume_follows_no_link_out_of_the_folder(gift, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    (mine / "notes.txt").write_text("my notes")
    links = {
        ".lock": "new.txt",
        ".on-save": "notes.txt",
        ".partial-starts.json": "notes.txt",
        ".partial-checkpoint-000003-step-12": ".",
    }
    for name, target in links.items():
        (gift.parent / name).unlink(missing_ok=True)
        (gift.parent / name).symlink_to(mine / target)
    older = shutil.copytree(gift, gift.with_name("checkpoint-000001-step-1"))
    gift.rename(gift.with_name("checkpoint-000002-step-6"))
    (older / "history").symlink_to(mine)
    forge(older, ["history/notes.txt"])  # It will be pruned.
    assert train(gift.parent, 2, keep=1, on_save=lambda path, is_best: None) == unbroken(simple)[0]
    assert {path.name: path.read_text() for path in mine.iterdir()} == {"notes.txt": "my notes"}


def test_a_checkpoint_made_of_links_as_in_a_download_cache_can_be_branched(gift, tmp_path):
    for file in list(gift.iterdir()):
        file.rename(tmp_path / "theirs" / file.name)
        file.symlink_to(f"../../{file.name}")
    assert train(tmp_path / "branch", 2, start_from=gift) == unbroken(simple)[0]


@pytest.fixture
def sharded(tmp_path):
    stored = Path(__file__).parent / "fixtures/format-1-runs/shards/run"
    return max(shutil.copytree(stored, tmp_path / "run").glob("checkpoint-*"))


def pickled(metadata, shards):
    return Marker()


def with_a_pickled_item(metadata, shards):
    for key in metadata.state_dict_metadata:
        metadata.state_dict_metadata[key] = BytesStorageMetadata()
    return metadata


class Attribute:
    def __init__(self, *arguments):
        self.arguments = arguments

    def __reduce__(self):
        return getattr, self.arguments


def with_a_method(metadata, shards):
    return Attribute(type(metadata), "__init__")


def pointing_outside(metadata, shards):
    for place in metadata.storage_data.values():
        shutil.copy(shards / place.relative_path, shards.parents[1])
        place.relative_path = f"../../{place.relative_path}"
    return metadata


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (pickled, "test_foreign.mark"),
        (with_a_pickled_item, "BytesStorageMetadata"),
        (pointing_outside, "points to"),
        (with_a_method, "no member of an enum"),
    ],
)
def test_shards_hold_only_tensors_and_torchs_own_metadata(change, words, sharded, tmp_path):
    file = sharded / "shards/.metadata"
    file.write_bytes(pickle.dumps(change(pickle.loads(file.read_bytes()), file.parent)))
    forge(sharded)
    with pytest.raises(ts.CheckpointError, match=words):
        train(tmp_path / "branch", 1, start_from=sharded)


def test_shards_that_the_manifest_does_not_list_are_not_read(gift, tmp_path):
    shard = {"__type__": "shard", "value": ("x", (1,), torch.float32)}
    torch.save(torch.load(gift / "state.pt") | {"x": shard}, gift / "state.pt")
    (gift / "shards").mkdir()
    (gift / "shards/.metadata").write_bytes(pickle.dumps(Marker()))
    forge(gift)
    with pytest.raises(ts.CheckpointError, match="does not list shards"):
        train(tmp_path / "branch", 2, start_from=gift)


class Colour(enum.Enum):
    RED = 1

    @classmethod
    def _missing_(cls, value):
        mark()


class Rights(enum.Flag):
    READ, WRITE = 1, 2


class Pair(collections.namedtuple("Pair", "a b")):
    def __new__(cls, *values):
        mark()


class Choosing(ts.Op):
    def forward(self, record):
        self.value = Colour.RED, Rights.READ | Rights.WRITE


def choose(folder, epochs):
    run = simple(epochs=epochs)[0] | Choosing() | ts.Checkpoint(folder, keep=1)
    run.seek(6) if epochs == 1 and folder.exists() else quiet(run)
    return run[Choosing].value


def one(*values):
    return ["rows", ["json", [len(values)]], ["json", list(values)]]


MADE = ["made", ["json", [0]]]
FORGED = {
    "a process": (MADE, [0, 1, "Object", "subprocess:Popen", None, []]),
    "a class with its own __new__": (MADE, [0, 1, "Object", f"{__name__}:Pair", None, []]),
    "a class that is not imported": (MADE, [0, 1, "Object", "antigravity:Thing", None, []]),
    "an unknown member": (["values", "Member", f"{__name__}:Colour", ["json", [2]]], None),
    "a function of Python": (["values", "Bound", None, ["tuples", "builtins:tuple", one("os.system", 1, 2)]], None),
    "addresses in an array": (MADE, [0, 1, "Array", None, ["arrays", ["|O", [1], "C", 0, 8]], []]),
}


@pytest.mark.parametrize("kind", FORGED)
def test_a_saved_attribute_reaches_no_code(kind, tmp_path):
    choose(tmp_path / "run", 1)
    [checkpoint] = (tmp_path / "run").glob("checkpoint-*")
    state, (value, batch) = torch.load(checkpoint / "state.pt"), FORGED[kind]
    top, _, views = json.loads(state["attributes"]["tree"])
    top[0][0][6] = value
    state["attributes"] |= {"tree": json.dumps([top, [batch] if batch else [], views]), "bytes": torch.ones(8).byte()}
    torch.save(state, checkpoint / "state.pt")
    forge(checkpoint)
    with pytest.raises(ts.CheckpointError, match=r"Choosing\.value: "):
        choose(tmp_path / "run", 2)


def test_members_of_enums_come_back(tmp_path):
    assert choose(tmp_path / "run", 1) == choose(tmp_path / "run", 1) == (Colour.RED, Rights.READ | Rights.WRITE)
