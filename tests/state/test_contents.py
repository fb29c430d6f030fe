"""Changes that no attribute shows: in tables, in large arrays, in shared memory, in caches and in compiled objects."""

import cProfile
import functools
import threading
import types

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial import cKDTree
from sklearn.tree import DecisionTreeRegressor
from torch import nn
from torch.utils.data import DataLoader, Dataset

import torchsteps as ts
from tests.state.trials import Fit, assert_exact, go, listening, pairs, run_of

pytestmark = pytest.mark.filterwarnings("error")


def many_kinds():
    return pd.DataFrame(
        {
            "w": [1.0, 2.0],
            "n": pd.array([1, None], dtype="Int64"),
            "text": ["a", None],
            "kind": pd.Categorical(["x", "y"], ["y", "x", "z"], ordered=True),
            "day": pd.to_datetime(["2020-01-01", None]),
            "zoned": pd.to_datetime(["2020-01-01", "2020-07-01"]).tz_localize("Europe/Paris"),
            "bins": pd.cut([1, 5], [0, 2, 9]),
            "lists": [[1], [2, 3]],
        },
        index=pd.MultiIndex.from_tuples([("a", 1), ("b", 2)], names=["letter", None]),
    )


def shrink(step):
    step.table.iloc[0, 0] *= 0.9
    return step.table.iloc[0, 0]


def add_row(step):
    step.table.loc[len(step.table)] = torch.rand(()).item()
    return step.table.to_numpy().sum()


def concatenate(step):
    step.table = pd.concat([step.table, pd.DataFrame({"w": [torch.rand(()).item()]})])
    return step.table["w"].sum()


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (many_kinds, shrink),
        (lambda: pd.DataFrame(columns=["a", "b"]), add_row),
        (lambda: pd.Series([1.0], name="w"), add_row),
        (lambda: pd.DataFrame({"w": [1.0]}), concatenate),
    ],
)
def test_a_table_comes_back(make, change, tmp_path):
    steps = []

    def build():
        steps.append(Fit(change, table=make()))
        return run_of(steps[-1])

    assert_exact(build, tmp_path)
    (pd.testing.assert_frame_equal if make().ndim == 2 else pd.testing.assert_series_equal)(
        steps[-2].table, steps[-1].table
    )


def test_a_table_that_is_only_read_is_the_scripts_and_a_dry_run_puts_one_back(tmp_path):
    go(run_of(Fit(lambda step: step.table["w"].sum(), table=many_kinds()))[0], tmp_path, stop=2)
    step = Fit(shrink, table=many_kinds().assign(w=5.0))
    run_of(step)[0].check()
    go(run_of(step)[0], tmp_path, stop=0)
    pd.testing.assert_frame_equal(step.table, many_kinds().assign(w=5.0))


def test_a_table_outside_comes_back(tmp_path):
    def build():
        log = pd.DataFrame(columns=["draw"])

        def note(step):
            log.loc[len(log)] = torch.rand(()).item()
            return log["draw"].sum()

        return run_of(Fit(note))

    assert_exact(build, tmp_path)


def test_a_table_that_would_not_come_back_the_same_warns(tmp_path):
    table = pd.DataFrame({"w": [1.0], "span": pd.period_range("2020", periods=1)})
    with pytest.warns(UserWarning, match="Fit.table holds an object of the class Period"):
        go(run_of(Fit(shrink, table=table))[0], tmp_path)


class Labelled(Dataset):
    """Its few samples go by labels far inside a long store."""

    PLACES = range(50_001, 50_007)

    def __init__(self, make):
        self.labels = make(100_000)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return pairs()[0][index], pairs()[1][index] + float(self.labels[self.PLACES[index]])


@pytest.mark.parametrize("make", [np.zeros, lambda n: [0.0] * n, lambda n: pd.Series(np.zeros(n))])
def test_a_change_to_one_label_of_many_comes_back(make, tmp_path):
    def build():
        data = Labelled(make)
        run, model = run_of(Fit(), data=DataLoader(data, 2, shuffle=True))
        return run | (lambda record: data.labels.__setitem__(data.PLACES[record.epoch], 1.0)), model

    assert_exact(build, tmp_path, stops=[4])


def test_the_last_save_reads_all_of_a_table_that_is_slow_to_read(tmp_path):
    def late(step):
        if step.context.step == 4:
            step.table.iloc[123_457, 0], step.table.attrs["note"] = "changed", 1
        return (step.table.iloc[123_457, 0] == "changed") + step.table.attrs.get("note", 0)

    table = pd.DataFrame({"file": [f"{number}.png" for number in range(200_000)]})
    assert_exact(lambda: run_of(Fit(late, table=table.copy())), tmp_path, stops=[6])


@pytest.mark.parametrize("replaces", [False, True])
def test_an_array_on_a_tables_column_follows_it_as_it_did(replaces, tmp_path):
    def change(step):
        if replaces:
            step.table["w"] = step.table["w"] * 0.9
        else:
            step.table.loc[0, "w"] *= 0.9
        return step.values[0] + step.table["w"].sum()

    def build():
        table = pd.DataFrame({"w": [1.0, 2.0], "n": [1, 2]})
        return run_of(Fit(change, table=table, values=table["w"].to_numpy()))

    assert_exact(build, tmp_path)


def test_a_change_to_one_element_of_a_huge_array_warns(tmp_path):
    with pytest.warns(UserWarning, match="Fit.table holds more than 256 MiB"):
        go(run_of(Fit(lambda s: s.table.__setitem__(12_345_677, 1) or 0, table=np.zeros(2**25 + 1)))[0], tmp_path, 1)


VIEWS = {
    "of a tensor": (lambda: torch.zeros(3, 4), lambda whole: whole[1:, 2]),
    "of a transposed tensor": (lambda: torch.zeros(3, 4).T, lambda whole: whole[1]),
    "of an array": (lambda: np.zeros((3, 4)), lambda whole: whole[::-1, 1]),
    "a tensor on an array": (lambda: np.zeros((3, 4)), lambda whole: torch.from_numpy(whole)[1]),
    "an array on a tensor": (lambda: torch.zeros(3, 4), lambda whole: whole.numpy()[1]),
}


@pytest.mark.parametrize("made_by_the_run", [False, True])
@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_that_the_run_has_made_is_a_view_again(kind, made_by_the_run, tmp_path):
    make, take = VIEWS[kind]

    def function(step):
        if step.part is None:
            step.whole = make() if made_by_the_run else step.whole
            step.part = take(step.whole)
        step.part += 0.25
        step.whole *= 1.5
        return step.whole.sum() + step.part[0]

    assert_exact(lambda: run_of(Fit(function, part=None, whole=None if made_by_the_run else make())), tmp_path)


def test_a_view_of_a_weight_follows_it_and_keeps_its_gradient(tmp_path):
    class Penalised(Fit):
        def forward(self, module, inputs, targets):
            if not hasattr(self, "row"):
                self.row, self.values = module.weight[0], module.bias.detach()
            return super().forward(module, inputs, targets) + self.row.square().sum() * self.values.sum()

    assert_exact(lambda: run_of(Penalised(), nn.Linear(4, 2)), tmp_path)


def test_a_cache_warns_only_if_it_holds_random_draws(tmp_path):
    class Projected(Fit):
        @functools.cache  # noqa: B019
        def projection(self, size):
            return torch.randn(size)

    @functools.lru_cache
    def ramp(size):
        return torch.arange(size)

    @functools.lru_cache
    def noise(size):
        return np.random.normal(size=size)

    assert_exact(lambda: run_of(Fit(lambda step: ramp(3).sum())), tmp_path / "pure")
    with listening() as said:
        go(run_of(Projected(lambda step: step.projection(2).sum() + noise(2).sum()))[0], tmp_path / "random")
    assert len(said) == 1 and "Projected.projection is a cache" in said[0] and "noise is a cache" in said[0]


def test_trying_a_cache_leaves_a_profiler_on(tmp_path):
    @functools.lru_cache
    def ramp(size):
        return torch.arange(size)

    def afterwards():
        pass

    with cProfile.Profile() as profiler:
        go(run_of(Fit(lambda step: ramp(3).sum()))[0], tmp_path)
        afterwards()
    assert afterwards.__code__ in [entry.code for entry in profiler.getstats()]


def test_a_cache_warns_if_it_goes_by_the_weights_or_is_changed(tmp_path):
    model = nn.Linear(4, 2)

    def draw():
        return torch.rand(())

    caches = {
        "teacher": lambda: model(torch.ones(4)).detach(),
        "helper": lambda: draw(),
        "layer": lambda: nn.Linear(1, 1),
        "changed": lambda: np.zeros(1),
        "seeded": lambda: np.random.default_rng(0).random(),
    }
    for name, function in caches.items():
        step = Fit(
            lambda step: isinstance(x := step.cache(), np.ndarray) and x.__iadd__(1)[0], cache=functools.cache(function)
        )
        with listening() as said:
            go(run_of(step, model)[0], tmp_path / name)
        assert len(said) == (name != "seeded"), name


class Pacer:
    """As a library would have it."""

    __module__ = "some_library"

    def __init__(self):
        self.lock, self.parts = threading.Lock(), {"calls": 0}

    def advance(self):
        with self.lock:
            self.parts["calls"] += 1
            return self.parts["calls"]


def test_a_librarys_object_with_a_lock_comes_back(tmp_path):
    assert_exact(lambda: run_of(Fit(lambda step: step.pacer.advance(), pacer=Pacer())), tmp_path)


def test_a_compiled_object_warns_if_it_changes(tmp_path):
    def tree(value):
        return DecisionTreeRegressor().fit([[0], [1]], [0, value]).tree_

    def grow(step):
        step.tree.__setstate__(tree(step.context.step + 2).__getstate__())
        return step.tree.value.sum()

    index = cKDTree(np.arange(8.0).reshape(4, 2))
    assert_exact(
        lambda: run_of(Fit(lambda step: index.query([1, 1])[0] + step.tree.max_depth, tree=tree(1))), tmp_path / "a"
    )
    with pytest.warns(UserWarning, match="Fit.tree is a Tree"):
        go(run_of(Fit(grow, tree=tree(1)))[0], tmp_path / "changed")


def test_a_monitor_that_steers_the_run_has_state(tmp_path):
    class Patient(ts.Monitor):
        def __init__(self, optimizer):
            super().__init__()
            self.optimizer, self.records = optimizer, 0

        def on_record(self, record):
            self.records += 1
            self.optimizer.param_groups[0]["lr"] = 0.05 / self.records

    def build():
        optimizer = torch.optim.SGD((model := nn.Linear(4, 2)).parameters(), 0.05)
        return run_of(Fit(), model, optimizer=optimizer, epochs=4)[0] | Patient(optimizer), model

    assert_exact(build, tmp_path)


@pytest.mark.parametrize("way", ["list", "dict", "key", "helper", "other key"])
def test_a_cache_warns_if_it_reaches_the_weights_through_what_holds_them(tmp_path, way):
    model, ones = nn.Linear(4, 2), torch.ones(4)
    models, by_name, things = [model], {"a": nn.Tanh(), "b": model}, {"net": model, "size": 3}
    helper = types.SimpleNamespace(models=(model,))
    caches = {
        "list": lambda: models[0](ones).detach(),
        "dict": lambda: sum(net(ones).sum().detach() for net in by_name.values()),
        "key": lambda: things["net"](ones).detach(),
        "helper": lambda: helper.models[0](ones).detach(),
        "other key": lambda: torch.ones(things["size"]),
    }
    with listening() as said:
        go(run_of(Fit(lambda step: step.cache().sum(), cache=functools.cache(caches[way])), model)[0], tmp_path)
    assert ["is a cache" in words for words in said] == ([] if way == "other key" else [True])
