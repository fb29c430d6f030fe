"""A log that another program has saved again is continued, or set aside with a warning and rebuilt."""

import csv
import io
import json
import warnings

import pytest

import torchsteps as ts
from tests.writers import logs


def table(change=lambda rows: rows, encoding="utf-8", **dialect):
    def resave(content):
        text = io.StringIO()
        csv.writer(text, **dialect).writerows(change(list(csv.reader(io.StringIO(content.decode())))))
        return text.getvalue().encode(encoding)

    return resave


def cells(change):
    return lambda rows: [rows[0], *([change(cell) for cell in row] for row in rows[1:])]


def lines(change):
    return lambda content: b"".join(change(content.splitlines(keepends=True)))


def objects(change):
    return lines(lambda rows: [f"{json.dumps(change(json.loads(row)))}\n".encode() for row in rows])


CONTINUED = {
    "CSV line feeds": table(lineterminator="\n"),
    "CSV quotes": table(quoting=csv.QUOTE_ALL),
    "CSV values in another order": table(lambda rows: [row[:3] + row[:2:-1] for row in rows]),
    "CSV no last line end": bytes.rstrip,
    "JSONL other order of names": objects(lambda row: dict(reversed(row.items()))),
    "JSONL 1.0 for 1": objects(lambda row: {name: float(value) for name, value in row.items()}),
}
REBUILT = {
    "CSV semicolons": table(delimiter=";"),
    "CSV semicolons and decimal commas": table(cells(lambda cell: cell.replace(".", ",")), delimiter=";"),
    "CSV decimal commas": table(cells(lambda cell: cell.replace(".", ","))),
    "CSV tabs": table(delimiter="\t"),
    "CSV UTF-16": table(encoding="utf-16"),
    "CSV carriage returns": table(lineterminator="\r"),
    "CSV 1.0 for 1": table(cells(lambda cell: cell and str(float(cell)))),
    "CSV rows in another order": table(lambda rows: [rows[0], *rows[:0:-1]]),
    "CSV columns in another order": table(lambda rows: [row[::-1] for row in rows]),
    "CSV an index column": table(lambda rows: [[number or "", *row] for number, row in enumerate(rows)]),
    "CSV a title": table(lambda rows: [["my run"], *rows]),
    "CSV a row of sums": table(lambda rows: [*rows, ["sum", *[""] * (len(rows[0]) - 1)]]),
    "JSONL rows in another order": lines(reversed),
    "JSONL one array": lambda content: json.dumps([json.loads(row) for row in content.splitlines()], indent=1).encode(),
}


def run(kind, folder, epochs, *ops):
    return ts.pipe(logs.stages(epochs), *ops, logs.writer(kind, folder), ts.Checkpoint("run")).run(verbose=False)


@pytest.mark.parametrize("form", [*CONTINUED, *REBUILT])
def test_a_log_that_was_saved_again(form, folder):
    kind = form.split()[0]
    path = folder / f"log.{kind.lower()}"
    run(kind, folder, 2)
    path.write_bytes(edited := (CONTINUED | REBUILT)[form](path.read_bytes()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert logs.agrees(kind, folder, run(kind, folder, 3))
    assert ["log.edited" in str(warning.message) for warning in caught] == [True] * (form in REBUILT)
    assert [aside.read_bytes() for aside in folder.glob("log.edited*")] == [edited] * (form in REBUILT)


@pytest.mark.parametrize("action", ["saved", "deleted"])
def test_a_log_that_is_saved_again_or_deleted_during_the_run(action, folder):
    def meddle(record):
        if record.index == 9:
            path = folder / "log.csv"
            path.unlink() if action == "deleted" else path.write_bytes(
                REBUILT["CSV semicolons"](path.read_bytes()[:-99])
            )

    with pytest.warns(UserWarning):
        report = run("CSV", folder, 3, meddle)
    assert logs.agrees("CSV", folder, report)
