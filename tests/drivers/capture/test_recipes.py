"""Each recipe of the manual gives the same bits with a ``Capture`` before each ``Iteration``."""

import re
import warnings
from pathlib import Path

import pytest
from torch import nn

import torchsteps as ts
from tests.common import assert_same, weights

DOCS = Path(__file__).parents[3] / "docs"
RECIPES = sorted(path.stem for path in (DOCS / "recipes").glob("*.md") if path.stem != "index")


def with_capture(parts):
    """The operands of a ``|``."""
    *left, last = parts
    return [*left, ts.Capture(), last] if isinstance(last, ts.Iteration) and left else parts


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_recipe(name, tmp_path, monkeypatch):
    text = (DOCS / "recipes" / f"{name}.md").read_text(encoding="utf-8")
    source = "\n".join(re.findall(r"^```\{testcode\}\n(?::[^\n]*\n)*(.*?)^```", text, re.DOTALL | re.MULTILINE))
    build, run, found = ts.Pipeline.__init__, ts.Pipeline.run, []

    def noting(pipeline, *args, **options):
        report = run(pipeline, *args, **options)
        modules = [part for part in pipeline.modules() if isinstance(part, nn.Linear | nn.Conv2d | nn.Embedding)]
        found[-1].append((weights(*modules), report.history))
        return report

    monkeypatch.setattr(ts.Pipeline, "run", noting)
    for captures in (False, True):
        (folder := tmp_path / str(captures)).mkdir()
        monkeypatch.chdir(folder)
        if captures:
            monkeypatch.setattr(ts.Pipeline, "__init__", lambda self, *parts: build(self, *with_capture(parts)))
        found.append([])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ts.seed(0)
            exec(compile(source, name, "exec"), {"__name__": "__main__"})
    assert found[0]
    assert_same(*found)
