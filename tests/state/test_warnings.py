"""What has changed and cannot be saved gets one warning with a cure, and nothing else gets any."""

import collections
import dataclasses
import io
import itertools
import logging
import time
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import torchsteps as ts
from tests.state.trials import Fit, assert_exact, go, listening, pairs, run_of

pytestmark = pytest.mark.filterwarnings("error")


def number_in_a_closure():
    calls = 0

    def function(step):
        nonlocal calls
        calls += 1
        return calls

    return Fit(function)


def global_number():
    script = {"__name__": "__main__", "calls": 0}
    exec("def function(step):\n global calls\n calls += 1\n return calls", script)
    return Fit(script["function"])


def class_attribute():
    class Shared(Fit):
        calls = 0

    def function(step):
        Shared.calls += 1
        return Shared.calls

    return Shared(function)


def function_attribute():
    def tick(step):
        tick.calls += 1
        return tick.calls

    tick.calls = 0
    return Fit(tick)


def outside(make, function):
    thing = make()
    return Fit(lambda step: function(thing))


def bump(thing, key=0):
    thing[key] += 1
    return thing[key]


def later(make):
    return Fit(lambda step: setattr(step, "value", make()) or 0)


def deep(levels=120):
    value = []
    for _ in range(levels):
        value = [value]
    return value


def new_hook():
    def function(step):
        step.layer.register_forward_hook(lambda *_: None)
        return 0

    return Fit(function, layer=nn.Identity())


class Unsaveable:
    def __init__(self):
        self.value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def cartpole():
    environment = gymnasium.make("CartPole-v1")
    environment.reset(seed=0)
    return environment


def play(environment):
    observation, _, done, _, _ = environment.step(int(torch.randint(2, ())))
    return (environment.reset()[0] if done else observation).sum()


OUTSIDE = {
    **{make.__name__: make for make in (number_in_a_closure, global_number, class_attribute, function_attribute)},
    "a dict": lambda: outside(lambda: {0: 0}, bump),
    "a list": lambda: outside(lambda: [0], bump),
    "a tensor": lambda: outside(lambda: torch.zeros(1), bump),
    "one of many tensors": lambda: outside(lambda: list(torch.zeros(150, 1)), lambda thing: bump(thing[120])),
    "an environment": lambda: outside(cartpole, play),
}


@pytest.mark.parametrize("kind", OUTSIDE)
def test_variables_and_what_they_hold_need_no_word_as_they_are_saved(kind, tmp_path):
    assert_exact(lambda: run_of(OUTSIDE[kind]()), tmp_path, stops=[4])


# The step, the path that the warning gives, and some of its words.
LOSSES = {
    "a state_dict that needs pickle": (
        lambda: outside(Unsaveable, lambda thing: setattr(thing, "value", object()) or 0),
        "thing",
        "without pickle",
    ),
    "an iterator": (lambda: Fit(lambda step: next(step.it), it=itertools.count()), "Fit.it", "a list and an index"),
    "a generator function": (lambda: Fit(lambda step: next(step.it), it=(x for x in range(99))), "Fit.it", "an index"),
    "a new iterator": (lambda: later(lambda: iter([1])), "Fit.value", "a list and an index"),
    "a new function": (lambda: later(lambda: lambda: 1), "Fit.value", "is code"),
    "an object that holds a file": (lambda: later(lambda: [Logbook(io.StringIO())]), "Fit.value", "state_dict"),
    "a class that the run defines": (lambda: later(lambda: type("Late", (), {})()), "Fit.value", "before run()"),
    "an iterator in a variable": (lambda: outside(itertools.count, next), "thing", "a list and an index"),
    "too many bytes": (lambda: later(lambda: torch.zeros(1).expand(2**26 + 1)), "Fit.value", "more than 256 MiB"),
    "too deep": (lambda: later(deep), "Fit.value", "more than 100 deep"),
    "a new hook": (new_hook, "Fit/layer", "before run()"),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_each_loss_is_told_once_at_the_first_save_and_ignore_silences_it(kind, tmp_path):
    make, path, words = LOSSES[kind]
    run, said = run_of(make())[0] | ts.Checkpoint(tmp_path / "told", every=2), []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: said.append((run.context.step, str(message)))
        run.run(verbose=False)
    [(step, text)] = said
    assert step == 2 and text.count("\n  - ") == 1
    assert f"\n  - {path} " in text and words in text and f"ignore={[path]}" in text
    for stop in 2, None:
        go(run_of(make())[0], tmp_path / "ignored", stop, ignore=[path])


def test_also_lifts_the_limit_of_size(tmp_path):
    def make():
        return [np.zeros(2**25 + 1)]

    def function(step):
        step.memory.extend([] if step.memory else make())
        return 0

    with listening() as said:
        go(run_of(Fit(function, memory=[]))[0], tmp_path / "unnamed", stop=1)
    assert 'also={"memory": ' in said[0]
    for changes in function, None:
        step = Fit(changes, memory=[])
        go(run_of(step)[0], tmp_path / "named", stop=int(bool(changes)), also={"memory": step.memory}, keep=1)
    assert np.size(step.memory) == np.size(make())


def test_one_warning_lists_all_and_a_later_loss_gets_its_own(tmp_path):
    def function(step):
        step.first, step.second, step.fine = iter([]), iter([]), step.context.step
        if step.context.epoch == 1:
            step.third = iter([])
        return 0

    with listening() as said:
        go(run_of(Fit(function))[0], tmp_path)
    assert len(said) == 2 and "ignore=['Fit.first', 'Fit.second']" in said[0] and "ignore=['Fit.third']" in said[1]


def test_the_rest_is_saved_beside_a_loss_and_what_is_ignored_is_not(tmp_path):
    def function(step):
        step.lost, step.count, step.counter, step.cache["a"] = iter([]), step.count + 1, step.counter + 1, 1
        return 0

    with listening():
        go(run_of(Fit(function, count=0, counter=0, cache={}))[0], tmp_path, 2, ignore=["Fit.count", "Fit.cache"])
    step = Fit(count=0, counter=0, cache={})
    go(run_of(step)[0], tmp_path)
    assert (step.count, step.counter, step.cache) == (0, 2, {})


def test_a_path_in_a_stage_names_the_stage(tmp_path):
    def build():
        stages = {name: later(lambda: iter([])) | ts.Iteration(nn.Linear(4, 2), [pairs()]) for name in ("a", "b")}
        return stages | ts.Epoch(1)

    with listening() as said:
        go(build(), tmp_path / "one", ignore=["a/Fit.value"])
    assert len(said) == 1 and "ignore=['b/Fit.value']" in said[0]
    go(build(), tmp_path / "both", ignore="Fit.value")


@dataclasses.dataclass
class Logbook:
    losses: list = dataclasses.field(default_factory=list)


class Cached(Dataset):
    def __init__(self, cache=dict):
        self.cache, self.reads = cache(), 0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.reads += 1
        if index not in self.cache if type(self.cache) is dict else self.cache[index] is None:
            self.cache[index] = tuple(tensor[index] for tensor in pairs())
        return self.cache[index]


QUIET = {
    "a list": (list, lambda log: log.append(torch.rand(()))),
    "a long list": (lambda: [0.5] * 500, lambda log: log.extend([1, 2])),
    "a list of dicts": (list, lambda log: log.append({"loss": 1.0})),
    "a dict of lists": (lambda: {"loss": []}, lambda log: log["loss"].append(1)),
    "a defaultdict of lists": (lambda: collections.defaultdict(list), lambda log: log["loss"].append(1)),
    "a list in an object": (Logbook, lambda log: log.losses.append(1)),
    "a file": (io.StringIO, lambda file: print("a line", file=file)),
    "a logger": (lambda: logging.getLogger("quiet"), lambda logger: logger.debug("a line")),
    "a setting that is only read": (lambda: {"table": np.arange(3), "it": iter([1])}, lambda x: x["table"].sum()),
    "a distribution": (lambda: torch.distributions.Categorical(logits=torch.zeros(3)), lambda prior: prior.sample()),
    "a dataset with a cache": (Cached, lambda data: data[int(torch.randint(6, ()))]),
    "a loader": (lambda: DataLoader(Cached(lambda: [None] * 6), 2, shuffle=True), list),
}


@pytest.mark.parametrize("kind", QUIET)
def test_logs_and_tools_outside_the_pipe_need_no_word(kind, tmp_path):
    make, function = QUIET[kind]
    assert_exact(lambda: run_of(outside(make, lambda thing: [function(thing), 0][1])), tmp_path, stops=[2])


def test_a_timer_and_a_file_that_a_piece_opens_need_no_word(tmp_path):
    class Timed(Fit):
        def setup(self):
            self.began, self.file = time.time(), (tmp_path / "log").open("a")

        def teardown(self):
            self.file.close()

    assert_exact(lambda: run_of(Timed(lambda step: step.file.write("a"))), tmp_path / "run")


@pytest.mark.parametrize("change", [lambda log: log.pop(0), list.reverse], ids=["pop", "reverse"])
def test_a_list_that_is_more_than_appended_to_is_no_log(change, tmp_path):
    def function(log):
        log.append(object())
        return [len(log) > 4 and change(log), 0][1]

    with listening() as said:
        go(run_of(outside(list, function))[0], tmp_path)
    assert len(said) == 1 and "thing holds an object of the class object" in said[0]


def test_saved_values_that_the_script_has_no_place_for_are_named(tmp_path):
    go(run_of(Fit(lambda step: bump(step.old), old=[0]))[0], tmp_path, stop=2)
    with pytest.warns(UserWarning, match=r"holds values for Fit\.old\[0\], which this script lacks"):
        go(run_of(Fit(lambda step: bump(step.new), new=[0]))[0], tmp_path)


BAD = [
    *({"also": value} for value in ([[]], {1: []}, {"": []}, {"n": 3}, {"n": None}, {"n": "text"}, {"n": nn.Linear})),
    *({"also": {"n": value}} for value in (np.float32(1), (1, ("a",)))),
    *({"ignore": value} for value in (3, [3], [""], [[]], None)),
]


@pytest.mark.parametrize("options", BAD, ids=range(len(BAD)))
def test_bad_arguments(options, tmp_path):
    [(name, value)] = options.items()
    with pytest.raises(ts.PipeError, match=f"^{name}"):
        ts.Checkpoint(tmp_path, **options)
    with pytest.raises(ts.PipeError, match=f"^checkpoint_{name}"):
        ts.TrainConfig(folder=tmp_path, **{f"checkpoint_{name}": value})


def test_a_trainer_has_both_options(tmp_path):
    def fit(folder, epochs, option=None):
        ts.seed(0)
        model, counts = nn.Linear(4, 2), {0: 0}
        options = {"also": {"checkpoint_also": {"counts": counts}}, "ignore": {"checkpoint_ignore": ["counts"]}}
        config = ts.TrainConfig(epochs=epochs, folder=folder, seed=0, verbose=False, **options.get(option, {}))
        trainer = ts.Trainer(None, "cpu", config=config)
        trainer.fit(model, lambda x, y: (x - y).square().mean() / bump(counts), pairs(), batch_size=2)
        return model.weight.tolist(), counts

    assert [fit(tmp_path / "ignore", epochs, "ignore")[1] for epochs in (1, 2)] == [{0: 3}, {0: 3}]
    fit(tmp_path / "also", 1, "also")
    assert fit(tmp_path / "also", 2, "also") == fit(None, 2)
    with pytest.raises(ts.PipeError, match="checkpoint_also needs a place"):
        fit(None, 1, "also")
