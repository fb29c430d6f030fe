"""The manual shows the real table, and each check can fail."""

import pytest

from tests.zoo import page
from tests.zoo.promises import PROMISES, Trial
from tests.zoo.row import Row
from tests.zoo.running import Script
from tests.zoo.table import ROWS


def test_the_manual_shows_the_table():
    text = page.PAGE.read_text(encoding="utf-8")
    assert text == page.with_table(text), "Run python -m tests.zoo.page."


def test_rows_name_only_promises_that_exist():
    assert {name for row in ROWS for name in row.cells} <= set(PROMISES)


@pytest.mark.slow
@pytest.mark.programs(Script("broken").module)
@pytest.mark.parametrize(
    ("flaw", "promise", "problem"),
    [
        ("another rate", "plain_loop", "The state differs"),
        ("another weight", "plain_loop", "The history of loss"),
        ("hidden state", "resume", "The state differs"),
        ("another weight", "two_ranks", "The state differs"),
        ("every sample twice", "two_ranks", "The first pass has the batches"),
        ("hidden state", "capture", "Capture has replayed 0 batches"),
        ("a warning", "no_warning", "It warns: Take care."),
    ],
)
def test_a_flaw_is_found(flaw, promise, problem, tmp_path):
    trial = Trial(Row("broken.build", ""), Script("broken.build", {"flaw": flaw}), tmp_path)
    assert any(found.startswith(problem) for found in PROMISES[promise](trial))
