"""Values of libraries and of Python's own modules, hooks, and the variables of other modules."""

import array
import collections
import configparser
import copy
import csv
import datetime
import decimal
import fractions
import functools
import gc
import importlib
import io
import multiprocessing
import random
import re
import sys
import types
import uuid
import weakref
import zoneinfo

import gymnasium
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests.state.test_attributes import Box, Transition, assign_once, count
from tests.state.trials import Fit, assert_exact, go, pairs, run_of

pytestmark = pytest.mark.filterwarnings("error")


class Scan(torch.Tensor):
    pass


def scan():
    tensor = torch.rand(2).as_subclass(Scan)
    tensor.spacing = (1.0, 2.0)
    return tensor


def scaled(value, factor):
    return value * factor


VALUES = [
    slice(1, None, -2),
    ...,
    datetime.date(2020, 2, 29),
    datetime.time(1, 2, 3),
    datetime.datetime(2020, 10, 25, 2, 30, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"), fold=1),
    datetime.timedelta(days=-1, microseconds=3),
    decimal.Decimal("1.10"),
    fractions.Fraction(1, 3),
    uuid.UUID(int=5),
    re.compile("a+", re.IGNORECASE),
    array.array("d", [0.5]),
    np.dtype("float16"),
    torch.channels_last,
    float,
    functools.partial(scaled, factor=2),
    gymnasium.spaces.Discrete(3),
    OmegaConf.create({"a": [1, {"b": "${a.0}"}]}),
    nn.Sequential(nn.Dropout(0.25), nn.Tanh()),
]


def test_values_of_many_libraries_come_back(tmp_path):
    def make():
        return [*map(copy.deepcopy, VALUES[:14]), functools.partial(scaled, factor=2), *copy.deepcopy(VALUES[15:])]

    first, second = (Fit(assign_once(lambda: [*make(), scan()])) for _ in range(2))
    go(run_of(first)[0], tmp_path, stop=1)
    go(run_of(second)[0], tmp_path, stop=1)
    assert [(type(x), repr(x)) for x in second.value] == [(type(x), repr(x)) for x in first.value]
    assert second.value[-1].spacing == (1.0, 2.0)


def test_a_long_buffer_comes_back_with_what_its_transitions_share(tmp_path):
    def make():
        states = [np.random.rand(3).astype("float32") for _ in range(3001)]
        rewards = [random.choice([random.random(), None, np.float64(1), b"a"]) for _ in range(3000)]
        pairs = zip(states, states[1:], rewards, strict=False)
        return collections.deque((Transition({"now": a, "next": b}, r) for a, b, r in pairs), maxlen=5000)

    first, second = (Fit(assign_once(make)) for _ in range(2))
    go(run_of(first)[0], tmp_path, stop=1)
    go(run_of(second)[0], tmp_path, stop=1)
    assert repr([x.reward for x in second.value]) == repr([x.reward for x in first.value])
    assert np.array_equal([x.state["now"] for x in second.value], [x.state["now"] for x in first.value])
    assert second.value[1500].state["next"] is second.value[1501].state["now"]


def test_a_config_of_omegaconf_is_saved_by_its_entries(tmp_path):
    def anneal(step):
        step.config.loss.weight *= 0.5
        step.config.loss.seen.append(1)
        return 0

    for rate in 1, 2:
        config = OmegaConf.create(
            {"rate": rate, "loss": {"weight": 1.0, "seen": [], "same": "${.weight}"}, "sizes": [rate]}
        )
        OmegaConf.set_struct(config, True)
        go(run_of(Fit(anneal, config=config))[0], tmp_path, stop=2)
    loss = {"weight": 1 / 8, "seen": [1] * 3, "same": 1 / 8}
    assert OmegaConf.to_container(config, resolve=True) == {"rate": 2, "loss": loss, "sizes": [2]}


class Keeper:
    def __init__(self, module):
        self.module = module

    def state_dict(self):
        return self.module.state_dict()

    def load_state_dict(self, state):
        self.versions = state._metadata
        self.module.load_state_dict(state)


def test_objects_with_a_state_dict_that_the_run_makes_come_back(tmp_path):
    def add(step):
        step.pool.append(Keeper(nn.Linear(1, 1).requires_grad_(False)))
        return sum(keeper.module.bias for keeper in step.pool)

    assert_exact(lambda: run_of(Fit(add, pool=[])), tmp_path)


def test_a_state_dict_keeps_the_versions_of_its_layers(tmp_path):
    for _ in range(2):
        keeper = Keeper(nn.BatchNorm1d(2))
        go(run_of(Fit(keeper=keeper))[0], tmp_path, stop=2)
    assert keeper.versions == {"": {"version": 2}}


def test_a_cache_of_something_with_no_name_is_no_obstacle(tmp_path):
    doubled = functools.cache(functools.partial(scaled, factor=2))
    assert_exact(lambda: run_of(Fit(lambda step: doubled(step.context.step))), tmp_path)


def test_generators_that_numpy_spawns_go_on(tmp_path):
    def spawn(step):
        (step.child,) = step.child.spawn(1) if step.context.step % 4 else step.parent.spawn(1)
        return step.child.random() + step.seeds.spawn(1)[0].generate_state(1)[0]

    def build():
        first = np.random.default_rng(1)
        return run_of(Fit(spawn, parent=np.random.default_rng(0), child=first, seeds=np.random.SeedSequence(2)))

    assert_exact(build, tmp_path)


def test_a_value_that_is_shared_with_workers_comes_back(tmp_path):
    def advance(step):
        step.epoch.value += 1
        return step.epoch.value

    assert_exact(lambda: run_of(Fit(advance, epoch=multiprocessing.Value("i", 0))), tmp_path, stops=[4])


def test_a_copy_of_the_model_that_the_run_makes_comes_back(tmp_path):
    def build():
        def remember(step):
            if step.context.step % 3 == 0:
                step.teacher = copy.deepcopy(model).requires_grad_(False)
            return step.teacher.weight.sum()

        model = nn.Linear(4, 2)
        return run_of(Fit(remember), model)

    assert_exact(build, tmp_path)


def halve(module, inputs, output):
    return output / 2


def shift(module, inputs, keywords, output):
    return output + 1


def removed():
    model = nn.Linear(4, 2)
    handle = model.register_forward_hook(halve)
    model.register_forward_hook(shift, with_kwargs=True)
    return run_of(Fit(lambda step: step.context.step == 1 and handle.remove() is None), model)


def coming_and_going():
    def switch(step):
        if step.context.step % 4 == 1:
            step.handle = model.register_forward_hook(shift, with_kwargs=True)
        elif step.context.step % 4 == 3:
            step.handle.remove()
        return 0

    model = nn.Linear(4, 2)
    return run_of(Fit(switch), model)


def on_a_parameter():
    def double(gradient):
        return 2 * gradient

    model = nn.Linear(4, 2)
    return run_of(Fit(lambda step: step.context.step == 1 and model.weight.register_hook(double) is None), model)


def in_each_process():
    class Hooking(Fit):
        def before_batches(self):
            model.register_forward_hook(halve)

    model = nn.Linear(4, 2)
    return run_of(Hooking(), model)


def of_torch():
    model = nn.Linear(4, 2)
    return run_of(Fit(lambda step: step.context.step == 1 and model.weight.register_hook(torch.sign) is None), model)


@pytest.mark.parametrize("build", [of_torch, removed, coming_and_going, on_a_parameter, in_each_process])
def test_hooks(build, tmp_path):
    assert_exact(build, tmp_path)


PROJECT = {
    "__init__.py": "from . import config, helpers, late, tally",
    "config.py": "WEIGHT = 1.0",
    "late.py": "STEPS = 0",
    "tally.py": """
SEEN = 0

def add(name):
    globals()[name] += 1
    return globals()[name]
""",
    "helpers.py": """
import random, threading
chance, calls = random.Random(0), 0

class Meter:
    made = 0

    def __init__(self):
        self.total, self.lock = 0, threading.Lock()

def jitter(meter):
    global calls, last
    from . import late
    from .tally import add
    late.STEPS += 1
    calls += late.STEPS + add("SEEN")
    Meter.made += 1
    meter.total += 1
    last = chance.random() + calls + Meter.made + meter.total + globals().get("last", 0)
    return last
""",
}


@pytest.mark.parametrize("place", ["site-packages", "source"])
def test_a_package_is_followed_wherever_it_is(place, tmp_path, monkeypatch):
    (folder := tmp_path / place / "my_project").mkdir(parents=True)
    for name, source in PROJECT.items():
        (folder / name).write_text(source)
    monkeypatch.syspath_prepend(folder.parent)

    def forget():
        for name in [name for name in sys.modules if name.startswith("my_project")]:
            del sys.modules[name]

    def build():
        forget()
        project = importlib.import_module("my_project")

        def function(step):
            project.config.WEIGHT *= 0.5
            return project.helpers.jitter(step.meter) + project.config.WEIGHT

        return run_of(Fit(function, meter=project.helpers.Meter()))

    assert_exact(build, tmp_path / "run")
    forget()


def test_a_module_that_is_held_as_a_value_is_read_whole(tmp_path):
    def build():
        config = types.ModuleType("config")
        return run_of(Fit(lambda step: count(step.config, "calls"), config=config))

    assert_exact(build, tmp_path)


def test_looking_asks_no_object_for_anything(tmp_path):
    class Lazy:
        def __getattr__(self, name):
            raise ImportError(name)

        @property
        def __class__(self):
            raise ImportError("__class__")

    class LazyModule(types.ModuleType):
        __getattr__ = Lazy.__getattr__

    missing, module = Lazy(), LazyModule("lazy")
    step = Fit(lambda step: step.context.step > 99 and missing.a + module.b, helper=Box(missing=missing))
    run_of(step)[0].check(verbose=False)
    go(run_of(step)[0], tmp_path)


class Counting(Dataset):
    """Loading changes it in the named way."""

    def __init__(self, change, scale=1.0):
        self.change, self.scale = change, scale
        self.calls, self.visits, self.cache, self.rows, self.last, self.is_loaded = 0, {}, {}, None, None, False

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return pairs()[0][index] * self.change(self, index), pairs()[1][index]


def plain_count(data, index):
    data.calls = data.calls + 1
    return data.calls / 9


def count_by_index(data, index):
    data.visits[index] = data.visits.get(index, 0) + 1
    return data.visits[index]


def mix_with_last(data, index):
    last, data.last = data.last, torch.tensor(index + 1.0)
    return 1 if last is None else last


def random_once(data, index):
    return data.cache.setdefault(index, torch.rand(()))


def cached(data, index):
    if index not in data.cache:
        data.cache[index] = torch.full((50_000,), data.scale)
    return data.cache[index][0]


def loaded_late(data, index):
    if not data.is_loaded:
        data.rows, data.is_loaded = torch.full((500_000,), data.scale), True
    return data.rows[0]


@pytest.mark.parametrize("change", [plain_count, count_by_index, mix_with_last, random_once, cached, loaded_late])
def test_what_loading_changes(change, tmp_path):
    assert_exact(lambda: run_of(Fit(), data=DataLoader(Counting(change), 2, shuffle=True)), tmp_path)


@pytest.mark.parametrize("change", [cached, loaded_late])
def test_a_cache_that_loading_fills_takes_no_room_and_beats_no_edit(change, tmp_path):
    for scale in 1.0, 2.0:
        data = Counting(change, scale)
        go(run_of(Fit(), data=DataLoader(data, 2, shuffle=True))[0], tmp_path, stop=4)
    assert change(data, 0) == change(data, 5) == 2
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 400_000


class Place:
    """A node of a graph, whose hash goes by an attribute."""

    def __init__(self, name):
        self.name, self.near, self.count = name, set(), 0

    def __hash__(self):
        return hash(self.name)


class Later(Box):
    factor = 3


def grow_graph(step):
    step.value.append(new := Place(len(step.value)))
    new.near.update(step.value)
    return sum(place in new.near for place in step.value) + len(step.value[0].near)


def nest_arrays(step):
    step.value.append(outer := np.empty(1, object))
    outer[0] = step.value[0] if len(step.value) > 1 else 1
    return sum(array[0] is step.value[0] for array in step.value)


def weigh_members(step):
    for member in step.value:
        member.count += member.weight
    return sum(member.count * member.weight for member in step.value) / 10


def pass_on(step):
    place = next(number for number, queue in enumerate(step.value) if queue)
    step.value[place + 1].append(step.value[place].pop())
    return place


def gather_gradients(step):
    step.value = torch.zeros(1, requires_grad=True) if step.value is None else step.value
    step.value.grad = torch.ones(1) + (0 if step.value.grad is None else step.value.grad)
    return step.value.grad


def take_class(step):
    if step.context.step == 1:
        step.value.__class__ = Later
    return getattr(step.value, "factor", 1)


def count_weakly(step):
    step.value[step] = step.value.get(step, 0) + 1
    return step.value[step]


def set_option(step):
    step.value["DEFAULT"]["seen"] = step.value["DEFAULT"].get("seen", "") + "x"
    return len(step.value["DEFAULT"]["seen"])


HIDDEN = {
    "a graph with hashes": (list, grow_graph),
    "arrays in arrays": (list, nest_arrays),
    "the members of a set": (lambda: {Box(weight=weight, count=0) for weight in range(6)}, weigh_members),
    "the keys of a dict": (lambda: {Box(weight=weight, count=0): 0 for weight in range(3)}, weigh_members),
    "a method of a generator": (lambda: random.Random(0).random, lambda step: step.value()),
    "a method of the global generator": (lambda: random.random, lambda step: step.value()),
    "many queues": (lambda: [collections.deque([1][number:]) for number in range(200)], pass_on),
    "a gradient": (lambda: None, gather_gradients),
    "another class": (Box, take_class),
    "a weak dict": (weakref.WeakKeyDictionary, count_weakly),
    "a ConfigParser": (configparser.ConfigParser, set_option),
    "a name that torch uses too": (lambda: None, lambda step: count(step, "_metadata")),
}


@pytest.mark.parametrize("kind", HIDDEN)
def test_state_in_less_common_places(kind, tmp_path):
    make, function = HIDDEN[kind]
    assert_exact(lambda: run_of(Fit(function, value=make())), tmp_path)


def test_a_class_that_a_function_has_made_does_not_keep_its_model_alive(tmp_path):
    def script():
        model = nn.Linear(4, 2)

        class Helper:
            __slots__ = ("count",)

            def size(self):
                return len(model.weight)

        class Local(Fit):
            def forward(self, module, inputs, targets):
                return super().forward(model, inputs, targets) * self.helper.size()

        go(run_of(Local(helper=Helper()), model)[0], tmp_path)
        return weakref.ref(model)

    model = script()
    gc.collect(), gc.collect()
    assert model() is None


def test_trying_a_cache_changes_no_buffer(tmp_path):
    norm = nn.BatchNorm1d(2)

    @functools.cache
    def normalised():
        return norm(torch.arange(4.0).view(2, 2)).detach()

    go(run_of(Fit(lambda step: normalised().sum()))[0], tmp_path)
    assert norm.num_batches_tracked == 1


LOGBOOK = """
import concurrent.futures, io
from matplotlib.figure import Figure

class Logbook:
    def __init__(self):
        self.count, self.file, self.axes = 0, io.StringIO(), Figure().subplots()
        self.uploads = concurrent.futures.ThreadPoolExecutor(1)

    def note(self):
        self.count += 1
        self.axes.plot([self.uploads.submit(abs, 1).result()])
        return self.count
"""


@pytest.mark.parametrize("file", ["logbook.py", "logbook/__init__.py"])
def test_a_helper_of_another_module_with_a_file_a_thread_and_a_figure(file, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(LOGBOOK)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "logbook", raising=False)

    def build():
        return run_of(Fit(lambda step: step.book.note(), book=importlib.import_module("logbook").Logbook()))

    assert_exact(build, tmp_path / "run", stops=[4])
    run = build()[0]
    run.check(verbose=False)
    assert run[0].book.count == 0


def test_the_mode_of_a_teacher_outside_the_pipe_comes_back(tmp_path):
    def build():
        teacher = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
        run, model = run_of(Fit(lambda step: teacher(torch.ones(4)).sum().detach()))
        return run | (lambda record: teacher.eval() and None), model

    assert_exact(build, tmp_path, stops=[6])


def test_a_pool_that_has_only_grown_is_named_unless_it_is_a_log_of_figures(tmp_path):
    def script(make):
        pool = []
        go(run_of(Fit(lambda step: pool.append(make()) or 0), epochs=1)[0], tmp_path / make.__name__)

    def opponent():
        return Box(act=lambda: 0)

    script(Figure)
    with pytest.warns(UserWarning, match="pool holds the function <lambda>"):
        script(opponent)


def test_a_writer_of_csv_that_the_run_opens_needs_no_word(tmp_path):
    def function(step):
        step.writer = csv.DictWriter(io.StringIO(), ["a"])
        return 0

    go(run_of(Fit(function))[0], tmp_path)


def test_a_check_undoes_a_hook_on_a_weight_and_a_change_in_an_array_of_lists():
    def function(step):
        step.rows[0].append(1)
        return model.weight.register_hook(torch.sign) is None

    model, rows = nn.Linear(4, 2), np.empty(1, object)
    rows[0] = []
    run_of(Fit(function, rows=rows), model)[0].check(verbose=False)
    (3 * model.weight.sum()).backward()
    assert rows[0] == [] and model.weight.grad.unique().tolist() == [3]
