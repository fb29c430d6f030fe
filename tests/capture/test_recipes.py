"""Each recipe of the manual gives the same bits with a ``Capture`` before each ``Iteration``."""

import re
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import torchsteps as ts
from tests.common import assert_same, weights
from torchsteps.engine.running.runner import Runner

DOCS = Path(__file__).parents[2] / "docs"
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
    build, run, stream, found = ts.Pipeline.__init__, Runner.execute, Runner.stream, []

    def noting(runner):
        pipeline, value = runner.context.root, run(runner)
        modules = [part for part in pipeline.modules() if isinstance(part, nn.Linear | nn.Conv2d | nn.Embedding)]
        found[-1].append((weights(*modules), runner.context.report().history, [value] * torch.is_tensor(value)))
        return value

    def streaming(runner, one_pass):
        for value in stream(runner, one_pass):
            found[-1].append(value)
            yield value

    monkeypatch.setattr(Runner, "execute", noting)
    monkeypatch.setattr(Runner, "stream", streaming)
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
