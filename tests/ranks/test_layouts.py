"""Layouts that large public programs have: DLRM's tables, torchtitan's experts and loss, and interleaved pipelines."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, ScheduleInterleaved1F1B
from torch.distributed.tensor.experimental import context_parallel
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.parallel import DistributedDataParallel

import torchsteps as ts
from tests.common import eval_step, train_step
from tests.ranks.meshes import assert_equal, mesh_of, results, whole_state
from tests.resuming import StopAt, tensors

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


def by_hand(model, batches, loss_of):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    for batch in batches:
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return whole_state(model)


def piped(model, batches, loss_of, *more):
    optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 0.1, momentum=0.5))
    ts.pipe(train_step(loss_of) | optimize | ts.Iteration(model, batches), *more).run(verbose=False)
    return whole_state(model)


def classify(module, batch):
    return cross_entropy(module(batch[0]), batch[1])


def own_batches():
    inputs, targets = (x[dist.get_rank() :: 2] for x in tensors(24))
    return list(zip(inputs.split(4), targets.split(4), strict=True))


class WithTables(nn.Module):
    """DDP wraps only the top, and each rank has a table that all batches look at."""

    def __init__(self, more_rows):
        super().__init__()
        torch.manual_seed(dist.get_rank())
        self.table = nn.Embedding(3 + more_rows * dist.get_rank(), 4)
        self.top = DistributedDataParallel(nn.Linear(4, 3))

    def forward(self, inputs):
        return self.top(inputs + collectives.all_reduce(self.table.weight[:3].sum(0)))


def with_tables(more_rows, folder):
    def train(*more):
        model = WithTables(more_rows)
        ema = ts.EMA(model, 0.5)
        return piped(model, own_batches(), classify, ema, ts.Epoch(1), *more), whole_state(ema.module)

    train(StopAt(2), ts.Checkpoint(folder / str(more_rows)))
    resumed = train(ts.Checkpoint(folder / str(more_rows)))
    return by_hand(WithTables(more_rows), own_batches(), classify), train(), resumed


def test_tables_beside_the_scripts_ddp_stay_each_ranks_own(tmp_path):
    for more_rows, of_ranks in results(2, with_tables, [0, 1], tmp_path).items():
        for expected, unbroken, resumed in of_ranks:
            assert_equal(unbroken[0], expected, more_rows)
            assert_equal(resumed, unbroken, more_rows)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(4, 3)
        self.experts = nn.ModuleDict({str(number): nn.Linear(3, 3) for number in range(2)})
        self.group = None

    def forward(self, inputs):
        hidden = self.first(inputs).tanh()
        if self.group is None:
            return sum(expert(hidden) for expert in self.experts.values())
        (expert,) = self.experts.values()
        in_its_place = torch.stack([hidden * (place == self.group.rank()) for place in range(2)])
        served = expert(collectives.all_reduce(in_its_place, group=self.group))
        return collectives.all_reduce(served, group=self.group)[self.group.rank()].clone()


def sharded_experts(factor, folder):
    mesh, model = mesh_of(("dp", 2), ("ep", 2)), Mixture()
    del model.experts[str(1 - mesh["ep"].get_local_rank())]
    model.group = mesh.get_group("ep")
    (expert,) = model.experts.values()
    expert.register_forward_hook(lambda module, inputs, output: output.clone())  # FSDP warns of a view.
    fully_shard(expert, mesh=mesh["dp"])
    if factor:
        expert.set_gradient_divide_factor(factor)
        expert.set_force_sum_reduction_for_comms(True)
    fully_shard(model)
    saver = ts.Checkpoint(folder / str(factor))
    return piped(model, ts.Batches(*tensors(24), batch_size=2), classify, ts.Epoch(1), saver)


def test_experts_under_fsdp_get_the_numbers_of_one_process_whoever_divides(tmp_path):
    expected = by_hand(Mixture(), ts.Batches(*tensors(24), batch_size=8), classify)
    for factor, of_ranks in results(4, sharded_experts, [None, 4.0], tmp_path).items():
        for found in of_ranks:
            assert_equal(found, {key: expected[key] for key in found}, factor, 1e-6)
        assert_equal(ts.load(tmp_path / str(factor), Mixture()).state_dict(), expected, factor, 1e-6)


def added_by_fsdp(name):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 3))
        fully_shard(model[0])
        fully_shard(model)  # It has no parameters of its own.
        model[0].set_gradient_divide_factor(1.0)
        model[0].set_force_sum_reduction_for_comms(True)
        return model

    def summed(module, batch):
        return cross_entropy(module(batch[0]), batch[1], reduction="sum")

    model = build()
    ema = ts.EMA(model, 0.0)
    found = piped(model, own_batches(), summed, ema)
    return by_hand(build(), own_batches(), summed), found, whole_state(ema.module)


def test_a_divide_factor_stays_in_force_and_a_root_without_parameters_is_averaged():
    for expected, found, average in results(2, added_by_fsdp, ["once"])["once"]:
        assert_equal([found, average], [expected] * 2, "weights")


def layers(frozen=()):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    for number in frozen:
        model[number].requires_grad_(False)
    return model


def some_of(model, numbers):
    """The same layers, under the same names."""
    part = nn.Sequential()
    for number in numbers:
        part.add_module(str(number), model[number])
    return part


def copying(module, batch):
    return mse_loss(module(batch), batch)


def scheduled(schedule):
    def loss_of(module, batch):
        losses = []
        if dist.get_rank() == 0:
            return schedule.step(batch)
        schedule.step(target=batch, losses=losses)
        return torch.stack(losses).mean()

    return loss_of


def in_halves(model):
    rank = dist.get_rank()
    part = some_of(model, (2 * rank, 2 * rank + 1))
    return part, ScheduleGPipe(PipelineStage(part, rank, 2, CPU), 2, loss_fn=mse_loss)


def interleaved(model):
    numbers = dist.get_rank(), dist.get_rank() + 2
    stages = [PipelineStage(some_of(model, [number]), number, 4, CPU) for number in numbers]
    return some_of(model, numbers), [x.submod for x in stages], ScheduleInterleaved1F1B(stages, 2, loss_fn=mse_loss)


BATCHES = list(tensors(12)[0].split(4))


def pipelines(name, folder):
    if name == "frozen":
        part, schedule = in_halves(layers(frozen=(0, 1)))
        return piped(part, BATCHES, scheduled(schedule))
    part, stages, schedule = interleaved(layers())
    if name == "cut anew":
        piped(part, BATCHES, scheduled(schedule), ts.Epoch(1), ts.Checkpoint(folder / name))
        part, schedule = in_halves(layers())
        return piped(part, BATCHES, scheduled(schedule), ts.Epoch(2), ts.Checkpoint(folder / name))
    optimize = ts.Optimize(torch.optim.SGD(part.parameters(), 0.1, momentum=0.5))
    stage = train_step(scheduled(schedule)) | optimize | ts.Iteration(stages, BATCHES)
    (stage | ts.Epoch(1) | ts.Checkpoint(folder / name)).run(verbose=False)
    return ts.load(folder / name, layers()).state_dict()


def test_pipelines_that_are_frozen_in_part_or_interleaved_have_the_numbers_of_one_process(tmp_path):
    expected = {
        "frozen": by_hand(layers(frozen=(0, 1)), BATCHES, copying),
        "cut anew": by_hand(layers(), 2 * BATCHES, copying),
        "list": by_hand(layers(), BATCHES, copying),
    }
    for name, (first, second) in results(2, pipelines, list(expected), tmp_path).items():
        assert_equal({**first, **second}, dict(expected[name]), name, 1e-6)


def with_the_schedule_of_another_copy(name):
    part, schedule = in_halves(layers())
    with pytest.raises(ts.PipeError, match="runs another copy of the module") as refusal:
        (eval_step(scheduled(schedule)) | ts.Iteration(copy.deepcopy(part), BATCHES)).run(verbose=False)
    return str(refusal.value)


def test_a_schedule_that_would_score_another_copy_is_refused():
    for text in results(2, with_the_schedule_of_another_copy, ["once"])["once"]:
        assert "PipelineStage(ema.module" in text


SEQUENCES = [tuple(torch.randn(2, 3, 8, 4, generator=torch.Generator().manual_seed(seed))) for seed in range(4)]


def token_by_token():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())


def regress(module, batch):
    return mse_loss(module(batch[0]), batch[1])


def compiled_in_parts(_):
    """The first rank makes its own backward pass and returns nothing, as the first stage of a pipeline does."""

    class Part(ts.steps.Train):
        def forward(self, module, batch):
            loss = module(batch).square().mean()
            return loss if dist.get_rank() else loss.backward()

    warnings.filterwarnings("ignore", "The .grad attribute")  # The compiler hides it, unless warnings are errors.
    found = []
    for step in (Part() | ts.Compile(backend="eager"), Part()):
        torch.manual_seed(dist.get_rank())
        model = nn.Linear(4, 4)
        stage = step | ts.Optimize(torch.optim.SGD(model.parameters(), 0.1)) | ts.Iteration(model, [torch.eye(4)] * 4)
        found.append((stage.run(verbose=False, mesh=mesh_of(("pp", 2))).last["loss"], whole_state(model)))
    return found


def test_a_compiled_step_of_a_model_in_parts_has_the_numbers_of_the_plain_one():
    for compiled, plain in results(2, compiled_in_parts, [""])[""]:
        assert_equal(compiled, plain, "compiled")


def with_context_parallelism(name):
    def forward(module, batch):
        parts = [tensor.clone() for tensor in batch]
        with context_parallel(mesh, buffers=parts, buffer_seq_dims=[1, 1], no_restore_buffers=set(parts)):
            (loss := regress(module, parts)).backward()
        return loss

    model, mesh = token_by_token(), mesh_of(("tp", 2))  # Where FSDP spans it, the name says nothing.
    if name != "not averaged":
        fully_shard(model, mesh=mesh)
    optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 0.1, momentum=0.5))
    stage = train_step(forward) | optimize | ts.Iteration(model, SEQUENCES, sharded=True if name == "right" else None)
    try:
        stage.run(verbose=False, mesh=mesh)
    except ts.PipeError as error:
        return str(error), whole_state(model)
    return "", whole_state(model)


def test_context_parallelism_has_the_numbers_of_one_process_or_is_refused_before_a_weight_changes():
    found = results(2, with_context_parallelism, ["right", "shared out", "not averaged"])
    for text, weights in found["right"]:
        assert text == ""
        assert_equal(weights, by_hand(token_by_token(), SEQUENCES, regress), "right", 1e-6)
    for name, cause in {"shared out": "different batches", "not averaged": "nothing averages"}.items():
        for text, weights in found[name]:
            assert cause in text
            assert_equal(weights, whole_state(token_by_token()), name)
