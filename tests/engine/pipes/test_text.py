from html.parser import HTMLParser

from torchmetrics.classification import MulticlassAccuracy

import torchsteps as ts
from tests.common import Kit, over


def nested():
    kit = Kit()
    metrics = {"loss": ts.Select(0) | ts.Mean(), "accuracy": ts.Select(1, 2) | MulticlassAccuracy(3)}
    stages = {"train": kit.train(clip_norm=1), "valid": ts.Every(2, kit.valid() | metrics, first=True)}
    return stages | ts.Epoch(20) | ts.EarlyStop("valid/loss", patience=3)


def test_print_reads_like_the_pipe():
    assert str(nested()).splitlines() == [
        "{",
        "    'train': (",
        "        Learn(CrossEntropyLoss)",
        "        | Optimize(Adam, clip_norm=1.0)",
        "        | Iteration(Sequential, DataLoader)",
        "    ),",
        "    'valid': Every(",
        "        2,",
        "        Check(CrossEntropyLoss)",
        "        | Iteration(Sequential, DataLoader)",
        "        | {'loss': Select(0) | Mean(), 'accuracy': Select(1, 2) | MulticlassAccuracy()},",
        "        first=True,",
        "    ),",
        "}",
        "| Epoch(20)",
        "| EarlyStop('valid/loss', patience=3)",
    ]


def test_a_short_pipe_takes_one_line():
    assert str(ts.Select(0) | ts.Every(3, abs, unit="step")) == "Select(0) | Every(3, abs, unit='step')"


def test_a_users_piece_shows_its_arguments_and_the_pieces_that_it_holds():
    class Mine(ts.Op):
        def __init__(self, optimizer, rho, name=None):
            super().__init__()
            self.inner = ts.Optimize(optimizer)

    assert str(Mine(Kit().optimizer, 0.05, name="x")) == "Mine(Adam, 0.05, name='x', inner=Optimize(Adam))"


def test_a_scheduler_function_shows_by_name():
    def warm_up(optimizer, total):
        raise AssertionError("printing builds nothing")

    assert "Optimize(Adam, accumulate=2, scheduler=warm_up)" in str(Kit().train(accumulate=2, scheduler=warm_up))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.open, self.tags, self.words = [], set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.open.append(tag)
        self.tags.add(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        self.words.append(data.strip("↻ "))


def test_the_diagram_names_every_piece_and_no_layer():
    page = Page(nested()._repr_html_())
    assert not page.open and page.tags <= {"div", "span", "b"}
    pieces = {"Learn", "Optimize", "Iteration", "Every", "Check", "Mean", "MulticlassAccuracy", "Epoch", "EarlyStop"}
    assert pieces | {"train", "valid", "accuracy", "2, first=True", "20"} <= set(page.words)
    assert not any("Dropout" in word for word in page.words)


def test_the_diagram_escapes_names():
    name = '<i>a & "b"</i>'
    page = Page((over([1]) | {name: ts.Select(name) | (lambda x: x)})._repr_html_())
    assert {name, repr(name), "<lambda>"} <= set(page.words) and page.tags <= {"div", "span", "b"}


def test_parts_of_a_pipe_have_a_diagram_too():
    for part in (ts.Epoch(2) | ts.Log(), ts.Branches({"a": abs}), ts.Every(2, abs)):
        page = Page(part._repr_html_())
        assert page.words and not page.open
