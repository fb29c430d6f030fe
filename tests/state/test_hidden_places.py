"""State on parameters, in a dataset's dicts, in queues, and in what the data changes as it is read."""

import contextvars
import queue
import signal
import threading
import time
import types

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import torchsteps as ts
from tests.state.trials import Fit, assert_exact, go, listening, pairs, run_of

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("made_by_the_script", [False, True])
def test_an_attribute_of_a_parameter_comes_back(made_by_the_script, tmp_path):
    def build():
        model = nn.Linear(4, 2)
        if made_by_the_script:
            model.weight.history = torch.zeros(())

        def scale(step):
            model.weight.history = getattr(model.weight, "history", torch.zeros(())).add_(1)
            return model.weight.history

        return run_of(Fit(scale), model)

    assert_exact(build, tmp_path)


class Relabelled(Dataset):
    def __init__(self):
        self.inputs, self.targets, self.pseudo = *pairs(), {}

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], self.pseudo.get(index, self.targets[index])


class Cached(Relabelled):
    def __getitem__(self, index):
        return self.load(index)

    def load(self, index):
        self.pseudo[index] = object()
        return self.inputs[index], self.targets[index]


def test_labels_in_a_dict_of_the_dataset_come_back(tmp_path):
    def build():
        dataset = Relabelled()
        run, model = run_of(Fit(), data=DataLoader(dataset, 2, shuffle=True))
        return run | (lambda record: dataset.pseudo.update({record.epoch: torch.randn(2)})), model

    assert_exact(build, tmp_path)


def test_a_cache_that_loading_fills_is_no_state(tmp_path):
    assert_exact(lambda: run_of(Fit(), data=DataLoader(Cached(), 2, shuffle=True)), tmp_path)


def test_a_change_in_a_queue_warns(tmp_path):
    go(run_of(Fit(pool=queue.Queue()))[0], tmp_path / "unchanged")
    with pytest.warns(UserWarning, match="Fit.pool has changed in a .*Use a deque"):
        go(run_of(Fit(lambda step: step.pool.put(1) or 0, pool=queue.Queue()))[0], tmp_path / "changed")


def test_reading_again_does_not_change_the_step_twice(tmp_path):
    def build():
        step = Fit(lambda step: step.served + sum(step.marks), served=0, marks=[])

        def batches():
            for batch in ts.Batches(*pairs(), batch_size=2):
                step.served += 1
                step.marks.append(0.25)
                yield batch

        return run_of(step, data=batches)

    assert_exact(build, tmp_path)


def test_a_variable_that_the_user_sets_after_an_error_is_no_change(tmp_path):
    def scale(step):
        return 1 / (not (is_broken and step.context.step == 4))

    is_broken, run = True, run_of(Fit(scale))[0] | ts.Checkpoint(tmp_path)
    with pytest.raises(ZeroDivisionError):
        run.run(verbose=False)
    is_broken = False
    with listening() as said:
        assert len(run.run(verbose=False).state_loss_map) == 9
    assert said == []


@pytest.mark.parametrize("where", ["a list", "a dict", "an object"])
def test_a_list_outside_comes_back(where, tmp_path):
    def build():
        losses, logs = [], {"loss": []}

        def from_list(step):
            losses.append(torch.rand(()).item())
            return sum(losses[-4:])

        def from_dict(step):
            logs["loss"].append(torch.rand(()).item())
            return sum(logs["loss"][-4:])

        def from_object(step):
            book.values.append(torch.rand(()).item())
            return sum(book.values[-4:])

        book = types.SimpleNamespace(values=[])
        return run_of(Fit({"a list": from_list, "a dict": from_dict, "an object": from_object}[where]))

    assert_exact(build, tmp_path)


@pytest.mark.parametrize("anew", [False, True])
def test_an_iterator_that_the_data_keeps_from_pass_to_pass_resumes(anew, tmp_path):
    def forever():
        while True:
            yield from torch.arange(4.0)

    def build():
        shifts = forever()

        def data():
            batches = zip(ts.Batches(*pairs(), batch_size=2), forever() if anew else shifts, strict=False)
            return ((inputs + shift, targets) for (inputs, targets), shift in batches)

        return run_of(Fit(), data=data)

    assert_exact(build, tmp_path)


def test_a_variable_that_holds_the_time_needs_no_word(tmp_path):
    def scale(step):
        nonlocal began
        began = time.time()
        return 0

    began = time.time()
    assert go(run_of(Fit(scale))[0], tmp_path).stop_reason is None


@pytest.mark.parametrize("where", ["a variable", "a dict", "an object"])
def test_a_flag_that_a_signal_has_set_does_not_stop_the_next_process(where, tmp_path):
    class Killer:
        is_told = False

        def handle(self, *_):
            self.is_told = True

    def script(send):
        is_told, flags, killer = False, {"stop": False}, Killer()

        def handle(*_):
            nonlocal is_told
            is_told = True

        def function(step):
            if send and step.context.step == 1:
                signal.raise_signal(signal.SIGUSR2)
            if is_told or flags["stop"] or killer.is_told:
                step.context.stop("told to")
            return 0

        def set_item(*_):
            flags["stop"] = True

        handlers = {"a variable": handle, "a dict": set_item, "an object": killer.handle}
        before = signal.signal(signal.SIGUSR2, handlers[where])
        try:
            return go(run_of(Fit(function))[0], tmp_path).stop_reason
        finally:
            signal.signal(signal.SIGUSR2, before)

    assert (script(send=True), script(send=False)) == ("told to", None)


class Local(threading.local):
    calls = 0


def in_a_thread_local(make):
    local = make()

    def function(step):
        local.calls = getattr(local, "calls", 0) + 1
        return local.calls

    return function


def in_a_context_variable(**default):
    variable = contextvars.ContextVar("calls", **default)

    def function(step):
        variable.set(variable.get(0) + 1)
        return variable.get()

    return function


def through_data(every):
    tensors = [torch.zeros(2) for _ in range(3000)]

    def function(step):
        for tensor in tensors[1::every]:
            tensor.data += 1
        return tensors[1][0]

    return function


@pytest.mark.parametrize(
    "make",
    [
        lambda: in_a_thread_local(threading.local),
        lambda: in_a_thread_local(Local),
        in_a_context_variable,
        lambda: in_a_context_variable(default=0),
    ],
)
def test_thread_local_and_context_variables(make, tmp_path):
    assert_exact(lambda: run_of(Fit(make())), tmp_path)
    run_of(step := Fit(make()))[0].check(verbose=False)
    assert step.function(step) == 1


def test_a_change_through_data_in_a_long_list(tmp_path):
    assert_exact(lambda: run_of(Fit(through_data(every=3000))), tmp_path, stops=[2])


PLACES = {
    "a step": lambda use: (step := Fit(use), step),
    "a module of a step": lambda use: (Fit(lambda step: use(step.part), part=(part := torch.nn.Module())), part),
    "a module outside": lambda use: (Fit(lambda step: use(part)), part := torch.nn.Module()),
}


@pytest.mark.parametrize("first", ["absent", "a buffer", "an attribute"])
@pytest.mark.parametrize("place", PLACES)
def test_the_first_buffer_of_something_comes_back(place, first, tmp_path):
    def count(holder):
        if getattr(holder, "counts", None) is None:
            vars(holder).pop("counts", None)
            holder.register_buffer("counts", torch.zeros(3, dtype=torch.float64))
        return holder.counts.add_(1).sum()

    def build():
        step, holder = PLACES[place](count)
        if first == "a buffer":
            holder.register_buffer("counts", None)
        elif first == "an attribute":
            holder.counts = None
        return run_of(step)

    assert_exact(build, tmp_path)


def test_so_does_one_that_an_earlier_run_of_the_pipe_has_registered(tmp_path):
    def count(step):
        if not hasattr(step, "counts"):
            step.register_buffer("counts", torch.zeros(3))
        return step.counts.add_(1).sum()

    run = run_of(Fit(count))[0] | ts.Checkpoint(tmp_path)
    for epochs in 1, 2:
        run.run(verbose=False, epochs=epochs)
    go(run_of(step := Fit(count))[0], tmp_path)
    assert step.counts.tolist() == [9] * 3


def test_the_first_parameter_of_a_step_is_not_lost_in_silence(tmp_path):
    def grow(step):
        step.scale = getattr(step, "scale", torch.nn.Parameter(torch.ones(())))
        return 0

    go(run_of(Fit(grow))[0], tmp_path, stop=2)
    with pytest.raises(ts.CheckpointError, match="Fit: scale is only in the checkpoint"):
        go(run_of(Fit(grow))[0], tmp_path)


def test_an_optimizer_inside_a_wrapper_that_has_no_state_of_its_own(tmp_path):
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner
            self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict
            self.step, self.zero_grad = inner.step, inner.zero_grad

        param_groups = property(lambda self: self.inner.param_groups)

    def build():
        model = torch.nn.Linear(4, 2)
        return run_of(Fit(), model, optimizer=Wrapper(torch.optim.Adam(model.parameters())))

    assert_exact(build, tmp_path)
