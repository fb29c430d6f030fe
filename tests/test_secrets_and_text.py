"""No file, tracker or message holds a secret, and names and text stay text wherever they are shown."""

import csv
import dataclasses
import json
import random
import string
from pathlib import Path

import pytest
import torch
from torch import nn

import torchsteps as ts
from torchsteps.__main__ import main
from torchsteps.support import secrets

SECRET = "Dummy7secret"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Learn(ts.steps.Train):
    def forward(self, module, inputs):
        return module(inputs).square().mean()


def stage():
    model = nn.Linear(4, 2)
    return Learn() | ts.Optimize(torch.optim.SGD(model.parameters(), 0.05)) | ts.Iteration(model, [torch.ones(8, 4)])


def leaks():
    return [str(path) for path in Path().rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@dataclasses.dataclass
class Login:
    user: str = "me"
    password: str = f"a {SECRET}"


SETTINGS = {
    "api_key": SECRET,
    "hub": {"HF_TOKEN": SECRET, "auth": {"user": "me", "word": SECRET}},
    "data": [f"s3://id:{SECRET}@bucket/a", {"secret": SECRET}],
    "login": Login(),
    "extra": ["--db-pass", SECRET],
    "path": Path(f"token={SECRET}"),
}
HARMLESS = {
    "end_token": 2,
    "image_token": "<image>",
    "class_token": "[CLS]",
    "split_token": "\n\n",
    "unk_token": "UNKNOWN",
    "media_token": [50256, 7],
    "tokenizer": "bert-base-uncased",
    "max_tokens": 512,
    "key": "image",
    "sort_key": "valid/loss",
    "use_auth_token": True,
    "hub_token": None,
    "api_key": "",
    "run": "sk-learn-baseline-with-dropout",
    "server": "http://localhost:5000/users/a@b",
    "prompt": "the first pass: a key: value",
    "commit": "a3f9c2e1b4d5a3f9c2e1b4d5a3f9c2e1b4d5a3f9",
}


def test_harmless_settings_stay():
    assert secrets.masked_values(HARMLESS) == HARMLESS
    words = ["--end-token", "2", "--image-token=<image>", "end_token=50256", "--key", "image", "--use-auth", "true"]
    assert secrets.masked_arguments(words) == words


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("password=1234 lr=1", "password=*** lr=1"),
        ("Cfg(api_key='a b', lr=1)", "Cfg(api_key='***', lr=1)"),
        (r'{"token": "a\"bcd", "lr": 1}', '{"token": "***", "lr": 1}'),
        ("auth=('me', 'word')", "auth=***"),
        ("Authorization: Bearer abcdef", "Authorization: ***"),
        ("sh -c 'x --password word --lr 1'", "sh -c 'x --password *** --lr 1'"),
        ("PGPASSWORD=word;Host=a", "PGPASSWORD=***;Host=a"),
        ("model_key={'api_key': 'word'}", "model_key={'api_key': '***'}"),
        ("comet_key=a3f9c2e1b4d5a3f9c2e1b4d5", "comet_key=***"),
        ("cache::ftp://me:a@b/c@host/d, ftp://you:e@host", None),
        ("use hf_" + "x" * 30, "use ***"),
    ],
)
def test_only_the_secret_goes(text, expected):
    assert secrets.masked(text) == (expected or "cache::ftp://me:***@host/d, ftp://you:***@host")


def test_a_secret_of_the_settings_is_known_after_any_option():
    secrets.masked_values({"password": "known-from-settings"})
    assert secrets.masked_arguments(["-p", "known-from-settings", "a"]) == ["-p", "***", "a"]


def test_random_secrets_go_from_random_surroundings():
    dice = random.Random(0)
    forms = ["--api-key {}", "hf_token={}", "'password': '{}'", "ftp://me:{}@host/a", "https://host/a?x=1&sig={}"]
    for _ in range(300):
        secret = "".join(dice.choices(string.ascii_letters, k=12))
        around = [
            " ".join(dice.choices(["lr=1", "a:b", '"', "'", "(", "x@y", "://", "end_token=2"], k=3)) for _ in "ab"
        ]
        shown = secrets.masked(f"{around[0]} {dice.choice(forms).format(secret)} {around[1]}")
        assert secret not in shown and secrets.masked(shown) == shown


def test_long_texts_pass():
    """In quadratic time each of these would take minutes."""
    for unit in ["ACGT", "://", "a://b:", "a.", "sk-", "eyJ-", "token=(", "key='", "?a", " ", "pass:"]:
        text = unit * (100_000 // len(unit))
        assert secrets.masked_values({"a": text, "sort_key": text, text: 1}).keys() == {"a", "sort_key", text}


class Own(ts.writers.Writer):
    def write(self, entry):
        Path("own.txt").write_text(f"{self.hyperparameters} {entry.texts}")


class Uploads(ts.Op):
    def forward(self, record):
        """It only has settings."""

    def resume_settings(self):
        return {"token": SECRET, "end_token": 2}

    def extra_repr(self):
        return f"token={SECRET!r}"


@pytest.mark.filterwarnings("error")
def test_no_file_of_a_run_holds_a_secret():
    for epochs in (1, 2):
        writer = ts.writers.CSV("a.csv", hyperparameters=SETTINGS | {"end_token": 2})
        run = ts.pipe(stage() | Uploads(), ts.Epoch(epochs), writer, ts.Checkpoint("run", config=SETTINGS))
        run.run(verbose=False)
    assert leaks() == [] and SECRET not in f"{run} {run._repr_html_()}"
    assert json.loads(Path("a.csv.json").read_text())["hyperparameters"]["end_token"] == 2


def test_reported_text_loses_only_what_is_surely_a_secret(capsys):
    values = {"source": f"ftp://me:{SECRET}@host", "api_key": SECRET, "sample": "the password: is long"}
    report = (stage() | ts.Epoch(1) | (lambda record: values) | Own(hyperparameters=SETTINGS)).run(verbose=False)
    assert leaks() == [] and SECRET not in repr(report)
    assert "the password: is long" in Path("own.txt").read_text()


def test_a_trainers_facts_are_masked():
    handler = ts.ConfigHandler(ts.TrainConfig(folder="run", trackers=["csv"]), facts=SETTINGS)
    ts.pipe(stage(), ts.Epoch(1), *handler.ops()).run(verbose=False)
    assert leaks() == [] and json.loads(Path("run/config.json").read_text())["api_key"] == "***"


def test_errors_and_warnings_hold_no_secret_and_no_escape_code():
    with pytest.raises(ts.PipeError) as refusal:
        ts.writers.CSV(f"s3://id:{SECRET}@bucket/a.csv")
    assert "s3://id:***@bucket/a.csv" in str(refusal.value) and SECRET not in repr(refusal.value)
    with pytest.raises(ts.CheckpointError, match=r"a\\x1b\[2J"):
        ts.Report.load("a\x1b[2J")
    Path("a\x1b[2J.csv").write_text("mine")
    with pytest.warns(UserWarning, match=r"a\\x1b\[2J.csv was not written"):
        (stage() | ts.Epoch(1) | ts.writers.CSV("a\x1b[2J.csv")).run(verbose=False)


def test_names_reach_the_terminal_spelt_out(capsys):
    odd = "größe\x1b]0;x\x07\x9b\r\u202e<b>"
    for folder in ("a", f"b{odd}"):
        run = {odd: stage()} | ts.Epoch(1) | (lambda record: {f"{odd}!": 1, "text": odd})
        run |= ts.Checkpoint(folder, config={odd: folder + odd})
        run.check()
        report = run.run(profile=True)
        print(run, report, report._repr_html_())
    assert main(["show", f"b{odd}"]) == main(["compare", "a", f"b{odd}"]) == 0
    assert main(["show", odd]) == main(["verify", odd]) == 2
    shown = "".join(capsys.readouterr())
    assert shown.replace("\n", "").isprintable() and r"größe\x1b]0;x\x07\x9b\r\u202e<b>/loss" in shown
    assert "<b>" not in report._repr_html_() and "\u202e<b>" not in run._repr_html_()


@pytest.mark.filterwarnings("error")
def test_text_in_a_csv_stays_text_and_survives_a_resume():
    marked, plain = ["007", "1e5", "1/2", "12:30", "TRUE", "\0=1", "\uff1d1"], ["3 cats", "a=1", 'long, "' * 30_000]
    values = {f"t{number}": text for number, text in enumerate(marked + plain)}
    run = stage() | ts.Epoch(1) | (lambda record: values) | ts.writers.CSV("a.csv")
    run.run(verbose=False)
    run.run(epochs=2, verbose=False)
    limit = csv.field_size_limit(10**6)
    with open("a.csv", newline="", encoding="utf-8") as file:
        rows = [[row[name] for name in values] for row in csv.DictReader(file)]
    csv.field_size_limit(limit)
    assert rows == [[f"'{text}" for text in marked] + plain] * 2


def test_a_resume_writes_through_no_link_but_those_to_its_own_logs():
    pytest.importorskip("tensorboard")

    def train(epochs):
        writers = ts.writers.CSV("run/a.csv"), ts.writers.JSONL("run/own.jsonl"), ts.writers.TensorBoard("run/board")
        ts.pipe(stage(), ts.Epoch(epochs), *writers, ts.Checkpoint("run")).run(verbose=False)

    Path("run").mkdir(), Path("home").mkdir(), Path("home/notes").write_text("mine")
    Path("run/own.jsonl").symlink_to("../own.jsonl")
    train(1)
    for path in [Path("run/a.csv"), Path("run/.a.csv.json.tmp"), *Path("run/board").iterdir()]:
        path.unlink(missing_ok=True)
        path.symlink_to(Path("home/notes").absolute())
    with pytest.warns(UserWarning, match="a.csv led out of the run's folder"):
        train(2)
    assert {path.name: path.read_text() for path in Path("home").iterdir()} == {"notes": "mine"}
    assert [len(Path(name).read_text().splitlines()) for name in ("run/a.csv", "own.jsonl")] == [3, 2]
