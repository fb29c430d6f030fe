"""Every argument of every public constructor and function, given odd values: it works, or we say why not."""

import collections
import dataclasses
import inspect
import json
import logging
import warnings

import numpy
import pytest
import torch
from omegaconf import DictConfig, ListConfig
from torch.optim import lr_scheduler

import torchsteps as ts
from tests.common import Kit, Learn, assert_same, dataset, linear, loader, quiet, weights
from torchsteps.state import codec

REFUSALS = (ts.PipeError, ts.CheckpointError, ImportError)
ODD = [
    *(None, True, 0, -1, 2, 0.5, float("nan"), float("inf"), "", "false", "1e-3", b"x"),
    *([], [1], ["x"], (None,), {}, {1: 2}, {"x"}, object(), object, len, lambda: None),
    *(torch.tensor(2), torch.ones(2), numpy.int64(2), numpy.float32(0.5), numpy.True_, numpy.ones(2), numpy.array(2)),
    *(ListConfig([1, 2]), DictConfig({"a": [1]})),
]


def public():
    found = {name: getattr(ts, name) for name in ts.__all__}
    for module in [item for item in found.values() if inspect.ismodule(item)]:
        found |= {f"{module.__name__.split('.')[-1]}.{name}": getattr(module, name) for name in module.__all__}
    return {
        name: item
        for name, item in found.items()
        if inspect.isfunction(item) or (inspect.isclass(item) and not issubclass(item, Exception))
    }


PUBLIC = public()


class Guess:
    def __init__(self, start, seed):
        self.start = start

    def ask(self):
        return self.start

    def tell(self, candidate, loss):
        pass


class Own(ts.writers.Writer):
    def write(self, entry):
        pass


class Soon(ts.Op):
    def forward(self, record):
        self.context.stop()


def small():
    return Kit(linear, data=list(loader(8)))


def valid_arguments(name, kit):
    """For the arguments that have no default, and those whose default would take long."""
    return {
        "Autocast": {"dtype": torch.float16},
        "AskTell": {"params": kit.model.parameters(), "make": Guess},
        "Shuffled": {"stream": range(8)},
        "Batches": {"tensors": dataset(8), "batch_size": 4},
        "Branches": {"branches": {"loss": ts.Select(0)}},
        "Callback": {"function": id},
        "Checkpoint": {"folder": "run", "resume": False},
        "Compile": {"backend": "eager"},
        "ConfigHandler": {"config": ts.TrainConfig()},
        "EMA": {"model": kit.model},
        "EarlyStop": {"monitor": "loss", "patience": 1},
        "Epoch": {"epochs": 1},
        "Every": {"n": 1, "piece": ts.Select(0)},
        "Iteration": {"module": kit.model, "data": kit.data},
        "Nevergrad": {"params": kit.model.parameters(), "algorithm": "OnePlusOne", "candidates": 1},
        "Optimize": {"optimizer": kit.optimizer},
        "Pipeline": {"parts": ts.Select(0)},
        "Record": {"values": {}},
        "SPSA": {"params": kit.model.parameters()},
        "Schedule": {"scheduler": lr_scheduler.StepLR(kit.optimizer, 1)},
        "Search": {"optimizer": ts.SPSA(kit.model.parameters())},
        "Select": {"keys": 0},
        "TimeLimit": {"seconds": 9},
        "descent.GradientFree": {"name": "SPSA"},
        "descent.Torch": {"optimizer": torch.optim.RMSprop},
        "find_lr": {"stage": kit.train(), "steps": 2} if name == "find_lr" else {},
        "load": {"folder": "saved", "module": kit.model},
        "pipe": {"parts": ts.Select(0)},
        "seed": {"n": 0},
        "steps.Step": {"criterion": kit.criterion, "gradient": True},
        "writers.CSV": {"path": "log.csv"},
        "writers.Entry": {"values": {}},
        "writers.JSONL": {"path": "log.jsonl"},
        "writers.TensorBoard": {"folder": "board"},
    }.get(name, {})


# Some of the keywords that go on to another library.
OPTIONS = {
    "Autocast": ["init_scale", "growth_interval", "enabled"],
    "Compile": ["fullgraph", "dynamic"],
    "descent.Adam": ["betas", "eps", "amsgrad", "fused"],
    "descent.AdamW": ["weight_decay"],
    "descent.GradientFree": ["lr", "directions"],
    "descent.LBFGS": ["history_size", "line_search_fn"],
    "descent.SGD": ["momentum", "dampening", "maximize"],
    "descent.Torch": ["lr", "centered"],
    "writers.WandB": ["tags", "save_code"],
}
PASSED_ON_FLAGS = {"enabled", "fullgraph", "dynamic", "amsgrad", "fused", "maximize", "centered", "save_code"}


def parameters(name):
    item = PUBLIC[name]
    found = list(inspect.signature(item.__init__ if inspect.isclass(item) else item).parameters.values())
    return found if inspect.isfunction(item) else [] if item.__init__ is object.__init__ else found[1:]


def call(name, kit, changes):
    given = valid_arguments(name, kit) | changes
    by_position = [p.name for p in parameters(name) if p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL)]
    args = [given.pop(key) for key in by_position if key in given]
    return (Own if name == "writers.Writer" else PUBLIC[name])(*args, **given)


def use(made, kit):
    """Train with it. Steps, and what would compile or reach a tracker, are only built."""
    step, iteration = Learn(kit.criterion), ts.Iteration(kit.model, kit.data)
    if isinstance(made, ts.descent.Descent):
        made = ts.Trainer(made, config=ts.TrainConfig(verbose=False))
    if isinstance(made, ts.TrainConfig):
        made = ts.Trainer(ts.descent.SGD(), config=dataclasses.replace(made, epochs=1))
    if isinstance(made, ts.Trainer):
        return made.fit(kit.model, kit.criterion, kit.data)
    if isinstance(made, torch.optim.Optimizer):
        made = ts.Search(made)
    if isinstance(made, ts.Callback):
        made = ts.Logger(callbacks=made)
    if isinstance(made, (ts.Batches, ts.Shuffled)):
        return list(made)
    if isinstance(made, ts.Iteration):
        return quiet(Nothing() | made)
    if isinstance(made, ts.Epoch):
        return quiet(kit.train() | made | Soon())
    if isinstance(made, (ts.Optimize, ts.Search)):
        return quiet(step | made | iteration)
    if isinstance(made, ts.Autocast):
        return quiet(step | made | ts.Optimize(kit.optimizer) | iteration)
    if isinstance(made, (ts.Mean, ts.Collect, ts.Select, ts.EMA)):
        return quiet(kit.train() | ts.Select(0) | made)
    if isinstance(made, ts.Op) and not isinstance(made, (ts.writers.WandB, ts.writers.MLflow)):
        return quiet(kit.train() | ts.Epoch(1) | made)


class Nothing(ts.steps.Eval):
    def forward(self, module, batch):
        return 1.0


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def arguments_of(name):
    return [p.name for p in parameters(name) if p.kind is not p.VAR_KEYWORD] + OPTIONS.get(name, [])


@pytest.mark.parametrize("name", [name for name in PUBLIC if arguments_of(name)])
def test_an_odd_argument_works_or_is_refused(name, record_property):
    kit, raw, counts = small(), [], collections.Counter()
    if name == "load":
        quiet(kit.train() | ts.Epoch(1) | ts.Checkpoint("saved"))
    call(name, kit, {})
    for argument in arguments_of(name):
        for value in ODD:
            try:
                with warnings.catch_warnings(action="ignore"):
                    made = call(name, kit, {argument: value})
                    # What a function of the user's does when it is called is not ours to foresee.
                    if not callable(value):
                        use(made, kit)
                counts["accepted"] += 1
            except REFUSALS:
                counts["refused"] += 1
            except Exception as error:
                raw.append(f"{argument}={value!r}: {error!r}"[:200])
    record_property("counts", json.dumps({**counts, "raw": len(raw)}))
    assert not raw, "\n".join(raw)


def is_flag(parameter):
    hint = parameter.annotation
    return hint is bool or bool in getattr(hint, "__args__", ())


FLAGS = [(name, p.name) for name in PUBLIC for p in parameters(name) if is_flag(p)]


@pytest.mark.parametrize(
    ("name", "flag"), FLAGS + [(name, x) for name in OPTIONS for x in OPTIONS[name] if x in PASSED_ON_FLAGS]
)
def test_false_in_quotes_is_refused(name, flag):
    with pytest.raises(ts.PipeError, match=f"{flag} must be .*True.*not 'false'"):
        call(name, small(), {flag: "false"})


def test_false_in_quotes_is_refused_by_methods():
    kit = small()
    calls = {
        ts.Pipeline.run: kit.train().run,
        ts.Pipeline.check: kit.train().check,
        ts.Pipeline.seek: lambda **flag: (kit.train() | ts.Epoch(1) | ts.Checkpoint("none")).seek(0, **flag),
        ts.Trainer.test: lambda **flag: ts.Trainer().test(kit.model, kit.criterion, kit.data, **flag),
        ts.Trainer.validate: lambda **flag: ts.Trainer().validate(kit.model, kit.criterion, kit.data, **flag),
        ts.Trainer.predict: lambda **flag: ts.Trainer().predict(kit.model, kit.data, **flag),
        ts.Context.stop: ts.Context().stop,
        ts.Report.plot: ts.Report().plot,
        ts.EMA.train: ts.EMA(kit.model).train,
        ts.Piece.register_buffer: lambda **flag: ts.Op().register_buffer("x", None, **flag),
    }
    classes = filter(inspect.isclass, PUBLIC.values())
    methods = {x for kind in classes for name, x in inspect.getmembers(kind, inspect.isfunction) if name[0] != "_"}
    for method in (method for method in methods if method.__module__.startswith("torchsteps")):
        for flag in filter(is_flag, inspect.signature(method).parameters.values()):
            with pytest.raises(ts.PipeError, match=f"{flag.name} must be True or False"):
                calls[method](**{flag.name: "false"})


@pytest.mark.parametrize("value", [0, 1, 2, None, numpy.True_, numpy.False_, torch.tensor(True)])
def test_a_flag_may_be_a_number_or_none(value):
    assert ts.Batches(torch.ones(3), batch_size=2, drop_last=value).drop_last is bool(value)
    assert ts.steps.Step(None, value).gradient is bool(value)
    assert small().train().run(verbose=value).history


@pytest.mark.parametrize(
    "build",
    [
        lambda kit: ts.Batches(torch.ones(2), batch_size=1, generator=0),
        lambda kit: ts.Log(None),
        lambda kit: ts.Log(level=None),
        lambda kit: ts.Iteration(kit.model, lambda epoch: kit.data),
        lambda kit: ts.Iteration(kit.model, kit.data, weight=lambda inputs, labels: 1),
        lambda kit: ts.AskTell(kit.model.parameters(), lambda start: None),
        lambda kit: ts.Autocast(torch.float16, init_scale="1e3"),
        lambda kit: ts.Compile(backnd="eager"),
        lambda kit: ts.descent.Torch(torch.optim.RMSprop, lr="1e-3"),
        lambda kit: ts.descent.LBFGS(line_search_fn="wolfe"),
        lambda kit: ts.descent.SGD(momentum=0.9, dampening="0"),
        lambda kit: ts.writers.CSV("log.csv", hyperparameters=DictConfig({"lr": "${nowhere}"})),
    ],
)
def test_what_would_fail_in_the_run_is_refused_at_once(build):
    with pytest.raises(ts.PipeError):
        build(small())


def test_what_only_the_run_can_tell_is_refused_before_any_update():
    kit = small()
    before, iteration = weights(kit.model), ts.Iteration(kit.model, kit.data)
    with pytest.raises(ts.PipeError, match="not available"):
        quiet(kit.train() | ts.Collect("cuda:99"))
    with pytest.raises(ts.PipeError, match="cannot work"):
        quiet(Learn(kit.criterion) | ts.Compile(backend="nowhere") | ts.Optimize(kit.optimizer) | iteration)
    assert_same(weights(kit.model), before)


@pytest.mark.filterwarnings("error::UserWarning")
class TestNumPyAndOmegaConf:
    def test_positions_and_levels(self):
        assert ts.Select(numpy.int64(1))(["a", "b"]) == "b"
        assert ts.Select(x=numpy.int8(0))([5]).kwargs == {"x": 5}
        assert isinstance(small().train()[numpy.int64(1)], ts.Optimize)
        assert ts.Log(level=numpy.int64(20)).level == logging.INFO

    def test_lists_of_objects(self):
        def listed(*items):
            return ListConfig(list(items), flags={"allow_objects": True})

        kit = small()
        halve = lr_scheduler.ExponentialLR(kit.optimizer, 0.5)
        optimize = ts.Optimize(listed(kit.optimizer), scheduler=listed(halve), log=ListConfig(["lr"]))
        run = Learn(kit.criterion) | optimize | ts.Iteration(kit.model, kit.data) | ts.Epoch(1)
        report = quiet(run | ts.Checkpoint("run", ignore=ListConfig(["Learn.cache"])), epochs=numpy.int64(1))
        assert report.history["lr"] == [0.01, 0.005]
        quiet(Nothing() | ts.Iteration(listed(kit.model), kit.data))

    def test_a_trainer_writes_the_same_files(self, tmp_path):
        def files(folder, config, betas):
            config = ts.TrainConfig(folder=folder, **config)
            ts.Trainer(ts.descent.Adam(betas=betas), config=config).fit(small().model, small().criterion, small().data)
            texts = [(tmp_path / folder / name).read_text() for name in ("config.json", "metrics.csv")]
            return json.loads(texts[0]) | {"folder": None}, texts[1]

        own = {"epochs": 2, "seed": 1, "clip_norm": 0.5, "verbose": False, "trackers": ["csv"], "checkpoint_ignore": []}
        of_numpy = own | {"epochs": numpy.int64(2), "clip_norm": numpy.float32(0.5), "verbose": numpy.False_}
        expected = files("a", own, [0.5, 0.75])
        assert files("b", DictConfig(own), ListConfig([0.5, 0.75])) == expected
        assert files("c", of_numpy, [numpy.float32(0.5), numpy.float32(0.75)]) == expected

    def test_hyperparameters(self):
        config = DictConfig({"lr": 0.1, "net": {"rates": ["${lr}", 1]}, "unset": "???"})
        assert Own(hyperparameters=config).hyperparameters == {"lr": 0.1, "net/rates": "[0.1, 1]", "unset": "???"}
        assert Own(hyperparameters={"sizes": [numpy.int64(3)]}).hyperparameters == {"sizes": "[3]"}

    def test_a_config_is_saved_as_plain_data(self):
        config = DictConfig({"a": 1, "b": ["${a}", {"c": 2}]})
        assert codec.decode(codec.encode([config, config.b])) == [{"a": 1, "b": [1, {"c": 2}]}, [1, {"c": 2}]]

    @staticmethod
    def trained(folder, epochs, betas=(0.8, 0.9), milestone=3):
        kit = Kit(linear, lambda p: torch.optim.Adamax(p, betas=ListConfig(list(betas))), list(loader(8)))
        parts = [lr_scheduler.LinearLR(kit.optimizer), lr_scheduler.MultiStepLR(kit.optimizer, ListConfig([2]))]
        scheduler = lr_scheduler.SequentialLR(kit.optimizer, parts, ListConfig([milestone]))
        quiet(kit.train(scheduler=scheduler) | ts.Epoch(epochs) | ts.Checkpoint(folder))
        return weights(kit.model)

    def test_lists_in_an_optimizer_and_a_scheduler_resume(self):
        self.trained("broken", 1)
        assert_same(self.trained("broken", 4), self.trained("whole", 4))

    @pytest.mark.parametrize("change", [{"betas": (0.5, 0.9)}, {"milestone": 10**9}])
    def test_a_change_in_those_is_noticed(self, change):
        self.trained("run", 1)
        with pytest.raises(ts.CheckpointError, match="another experiment"):
            self.trained("run", 2, **change)


def test_resume_given_as_one_still_compares_seeds():
    def fit(seed, resume):
        kit, config = small(), ts.TrainConfig(folder="run", seed=seed, resume=resume, verbose=False)
        ts.Trainer(config=config).fit(kit.model, kit.criterion, kit.data)

    fit(1, True)
    with pytest.raises(ts.CheckpointError, match="its seed was 1"):
        fit(2, 1)
