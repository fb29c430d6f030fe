"""No tracker gets a secret."""

import sys

from tests.test_secrets_and_text import SECRET, SETTINGS, leaks
from tests.writers import logs


def test_not_from_settings_tags_or_the_command_line(kind, folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--password", SECRET])
    tags = {"tags": SETTINGS} if kind == "MLflow" else {}
    report = (logs.stages(1) | logs.writer(kind, folder, hyperparameters=SETTINGS, **tags)).run(verbose=False)
    assert leaks() == [] and logs.read(kind, folder).keys() == report.history.keys()
