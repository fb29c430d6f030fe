import logging
import random
import warnings

import numpy
import pytest
import schedulefree
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchmetrics.classification import MulticlassAccuracy

import torchsteps as ts
from tests.common import (
    Check,
    Kit,
    Learn,
    StopAt,
    assert_same,
    dataset,
    eval_step,
    linear,
    loader,
    quiet,
    train_step,
    weights,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Noisy(Dataset):
    def __init__(self):
        self.rows, self.own, self.reads = dataset(), numpy.random.default_rng(0), 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        inputs, label = self.rows[index]
        self.reads += 1
        noise = random.random() + numpy.random.rand() + self.own.random() + self.reads / 100
        return inputs + torch.randn(4) + noise, label


class Shuffling:
    def __init__(self):
        self.batches = list(loader())

    def __iter__(self):
        random.shuffle(self.batches)
        return iter(self.batches)


class Stateful(ts.steps.Train):
    def __init__(self, optimizer):
        super().__init__(nn.CrossEntropyLoss())
        self.calls, self.past, self.shift = 0, [], torch.zeros(4)
        self.generator = torch.Generator().manual_seed(3)
        self.own = ts.Optimize(optimizer, accumulate=4, scheduler=cosine)
        self.register_buffer("last", None)

    def forward(self, module, batch):
        self.calls += 1
        self.past.append(self.calls)
        self.shift += torch.rand(4, generator=self.generator)
        inputs = batch[0].mul_(0.9) + self.shift + (0 if self.last is None else self.last)
        self.last = inputs.mean()
        loss = self.criterion(module(inputs), batch[1]) * len(self.past) / self.calls**0.5
        self.own.update(loss)
        return loss


def cosine(optimizer, total):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)


def full(kit):
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(kit.optimizer, patience=0)
    metrics = {"loss": ts.Select(0) | ts.Mean(), "accuracy": ts.Select(1, 2) | MulticlassAccuracy(3)}
    train = kit.train(accumulate=4, clip_norm=1.0, log=["lr"]) | {**metrics, "mid": ts.Every(5, kit.valid())}
    stages = {"train": train, "valid": ts.Every(2, kit.valid() | metrics)}
    return stages | ts.Epoch(4) | ts.Schedule(plateau, "valid/loss") | ts.EarlyStop("valid/loss", 5, restore=True)


def plain(kit):
    return kit.train() | ts.Epoch(2)


def with_closure_state(kit):
    count, seen = 0, []

    def forward(module, batch):
        nonlocal count
        count += 1
        seen.append(count)
        return kit.loss(batch) * sum(seen)

    return train_step(forward) | ts.Optimize(kit.optimizer) | ts.Iteration(kit.model, kit.data) | ts.Epoch(2)


def unfreezing(kit):
    kit.model[0].requires_grad_(False)
    return plain(kit) | (lambda record: kit.model[0].requires_grad_(True) and None)


CASES = {
    "full": (Kit, full),
    "built scheduler": (Kit, lambda kit: kit.train(scheduler=cosine(kit.optimizer, 12)) | ts.Epoch(2)),
    "planned scheduler": (Kit, lambda kit: kit.train(scheduler=cosine, batches=4) | ts.Epoch(3)),
    "bare iteration": (Kit, Kit.train),
    "noisy data": (lambda: Kit(data=DataLoader(Noisy(), 4, shuffle=True)), plain),
    "own generator": (lambda: Kit(data=loader(shuffle=True, generator=torch.Generator().manual_seed(5))), plain),
    "data that shuffles itself": (lambda: Kit(data=Shuffling()), plain),
    "data function": (lambda: Kit(data=lambda: iter(loader(shuffle=True))), plain),
    "stateful step": (
        lambda: Kit(data=list(loader())),
        lambda kit: Stateful(kit.optimizer) | ts.Iteration(kit.model, kit.data) | ts.Epoch(2),
    ),
    "closure state": (Kit, with_closure_state),
    "unfreezing": (Kit, unfreezing),
    "lbfgs": (lambda: Kit(make_optimizer=lambda p: torch.optim.LBFGS(p, lr=0.1, max_iter=2)), plain),
    "schedule-free": (lambda: Kit(make_optimizer=schedulefree.AdamWScheduleFree), plain),
    "lazy module": (lambda: Kit(lambda: nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.Linear(5, 3))), plain),
    "persistent workers": (
        lambda: Kit(data=DataLoader(Noisy(), 4, shuffle=True, num_workers=1, persistent_workers=True)),
        plain,
    ),
}


@pytest.mark.parametrize("when", ["before", "midway"])
@pytest.mark.parametrize("case", [pytest.param(name, marks=[pytest.mark.slow] * ("workers" in name)) for name in CASES])
def test_the_run_after_a_check_is_bit_identical(case, when):
    results = []
    for checked in (False, True):
        make_kit, make_run = CASES[case]
        kit = make_kit()
        run = make_run(kit) | StopAt(4 if when == "midway" else 0)
        if when == "midway":
            assert quiet(run).stop_reason == "asked to"
        if checked:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The check did not get")
                assert run.check().state_loss_map
        report = quiet(run)
        results.append((weights(kit.model), torch.rand(1), report.history, dict(report.state_loss_map)))
    assert_same(results[1], results[0])


def test_it_reaches_rare_branches_and_the_end_of_the_epoch():
    kit = Kit()
    rare = {"rare": ts.Every(1000, ts.Select(0)), "mid": ts.Every(500, kit.valid(), unit="step")}
    tail = ts.Every(50, lambda record: {"late": 1})
    report = ({"train": kit.train() | rare, "valid": ts.Every(10, kit.valid())} | ts.Epoch(None) | tail).check()
    assert set(report.last) == {"train/rare", "train/mid/loss", "train/loss", "valid/loss", "late"}
    assert report.progress["train"].total_batches_processed == 2
    assert report.stop_reason is None


@pytest.mark.parametrize(
    ("valid", "error", "words"),
    [
        (lambda kit: kit.valid() | {"los": ts.Select(0) | ts.Mean()}, ts.PipeError, "Did you mean 'valid/los'"),
        (lambda kit: kit.valid() | {"loss": ts.Select(2, 1) | MulticlassAccuracy(3)}, ValueError, "preds"),
        (lambda kit: eval_step(lambda m, b: 1 / 0) | ts.Iteration(kit.model, kit.data), ZeroDivisionError, "'valid'"),
    ],
)
def test_it_finds_late_failures_and_still_puts_all_back(valid, error, words):
    kit = Kit()
    before, random_state = weights(kit.model), torch.get_rng_state()
    run = {"train": kit.train(), "valid": ts.Every(5, valid(kit))} | ts.Epoch(9) | ts.EarlyStop("valid/loss", 2)
    with pytest.raises(error, match=words):
        run.check()
    assert_same((weights(kit.model), torch.get_rng_state()), (before, random_state))
    assert not kit.optimizer.state and not kit.optimizer._optimizer_step_pre_hooks


class Unsavable(ts.Op):
    def get_extra_state(self):
        return object() if self.context.step else None

    def set_extra_state(self, state):
        pass


def test_state_that_cannot_be_saved(capsys):
    with pytest.warns(UserWarning, match=r"Unsavable.*cannot be saved"):
        (Kit().train() | Unsavable() | ts.Epoch(2)).check()
    assert capsys.readouterr().out.startswith("check ended with warnings")


GENERATOR, MEMORY, CALLS = torch.Generator(), [], 0


class UsesGlobals(ts.steps.Eval):
    def forward(self, module, batch):
        global CALLS
        CALLS += 1
        MEMORY.append(torch.rand(1, generator=GENERATOR))
        return float(len(MEMORY) + CALLS)


def test_the_global_variables_of_a_script_or_notebook_are_put_back():
    before = GENERATOR.get_state()
    assert (UsesGlobals() | ts.Iteration(None, [1, 2, 3])).check().last == {"loss": 3}
    assert (MEMORY, CALLS) == ([], 0) and torch.equal(GENERATOR.get_state(), before)


def test_it_writes_and_prints_nothing(tmp_path, capsys, caplog):
    with caplog.at_level(logging.INFO):
        (Kit().train() | ts.Epoch(2) | ts.Log() | ts.Checkpoint(tmp_path / "run")).check(verbose=False)
    assert not list(tmp_path.iterdir()) and not caplog.records and capsys.readouterr() == ("", "")


def test_it_warns_of_parameters_in_no_optimizer():
    kit = Kit(make_optimizer=lambda parameters: torch.optim.SGD(list(parameters)[:-2], lr=0.1))
    with pytest.warns(UserWarning, match=r"in no optimizer.*: module\.4\.weight, module\.4\.bias\."):
        kit.train().check()
    assert kit.model[4].weight.grad is None
    kit.model[4].requires_grad_(False)
    kit.train().check()


def test_it_warns_of_parameters_with_no_gradient():
    model = nn.ModuleDict({"used": linear(), "spare": linear()})
    step = train_step(lambda module, batch: module["used"](batch[0]).sum())
    with pytest.warns(UserWarning, match=r"got no gradient: module\.spare\.weight, module\.spare\.bias\."):
        (step | ts.Optimize(torch.optim.SGD(model.parameters())) | ts.Iteration(model, loader())).check()


def test_evaluation_alone_needs_no_optimizer(capsys):
    assert list(Kit().valid().check().last) == ["loss"]
    assert capsys.readouterr().out.startswith("check passed (batches: eval 2)")


class Wrapper(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return self.source


@pytest.mark.parametrize("wrap", [lambda s: s, lambda s: lambda: s, lambda s: DataLoader(Wrapper(s), batch_size=None)])
def test_data_that_can_be_read_once_is_not_touched(wrap):
    stream = (batch for batch in loader())
    kit = Kit(data=wrap(stream))
    run = {"train": kit.train(), "valid": kit.valid()} | ts.Epoch(1) | ts.EarlyStop("train/loss", 1)
    with pytest.warns(UserWarning, match="leaves out stage 'train'.*generator.*read only once"):
        assert list(run.check().last) == ["valid/loss"]
    assert quiet(run).progress["train"].total_batches_processed == 6


def test_an_iterator_in_a_step_is_not_touched():
    kit, extra = Kit(), iter(range(6))
    step = train_step(lambda module, batch: kit.loss(batch) * next(extra))
    with pytest.warns(UserWarning, match="its step draws on"):
        (step | ts.Optimize(kit.optimizer) | ts.Iteration(kit.model, kit.data)).check()
    assert next(extra) == 0


def test_an_iterator_that_keeps_its_place_in_attributes_is_checked_and_put_back():
    class Counter:
        place = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.place += 1
            return self.place

    kit, extra = Kit(), Counter()
    step = train_step(lambda module, batch: kit.loss(batch) * next(extra))
    assert "loss" in (step | ts.Optimize(kit.optimizer) | ts.Iteration(kit.model, kit.data)).check().last
    assert next(extra) == 1


def test_modes_gradients_hooks_and_counts_are_as_before():
    kit, calls, progress = Kit(), [], ts.progress.LoopProgress()
    kit.loss(next(iter(kit.data))).backward()
    gradients = [parameter.grad.clone() for parameter in kit.model.parameters()]
    kit.model.eval().register_forward_hook(lambda *args: calls.append(1))
    run = Learn(kit.criterion) | ts.Optimize(kit.optimizer) | ts.Iteration(kit.model, kit.data, progress=progress)
    run.check()
    assert_same([parameter.grad for parameter in kit.model.parameters()], gradients)
    assert not calls and not kit.model.training and progress == ts.progress.LoopProgress()
    quiet(run)
    assert len(calls) == 6


def test_a_stop_before_the_end_is_told():
    kit = Kit()
    run = Check(lambda logits, labels: logits.sum() * float("nan")) | ts.Iteration(kit.model, kit.data) | ts.StopOnNaN()
    with pytest.warns(UserWarning, match="did not get to the end.*StopOnNaN"):
        run.check()


def test_a_pipe_that_cannot_run_is_refused():
    with pytest.raises(ts.PipeError, match="no loop"):
        (Learn() | ts.Select(0)).check()
