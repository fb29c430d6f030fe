"""What the script has set up stays its own: its DDP, seeds and sampler, and parameters that it leaves to a rank."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torchsteps as ts
from tests.common import eval_step, train_step
from tests.forking import Raised
from tests.ranks.meshes import assert_equal, results, whole_state
from tests.resuming import StopAt, tensors

pytestmark = pytest.mark.slow


class Wide(nn.Module):
    """It fills several buckets, and its layers are not used in the order in which they are made."""

    def __init__(self, is_sparse):
        super().__init__()
        self.head, self.middle = nn.Linear(300, 3), nn.Sequential(nn.Linear(300, 300), nn.Dropout(0.2))
        self.first, self.norm = nn.Linear(4, 300), nn.BatchNorm1d(300)
        self.own, self.table = nn.Parameter(torch.ones(3)), nn.Embedding(2, 3, sparse=is_sparse)

    def forward(self, x):
        return self.head(self.middle(self.norm(self.first(x)).relu())) * self.own + 2 * self.table((x[:, 0] > 0).long())


class Port:
    """A script with DDP, a seed for each rank and a sampler."""

    def __init__(self, variant):
        rank = dist.get_rank()
        options = {} if variant == "low rank" else {"bucket_cap_mb": 0.1}  # On gloo, that hook hangs with several.
        torch.manual_seed(0)
        self.model = Wide(is_sparse=variant == "sparse")
        group = None
        if variant == "unused":
            self.model.spare = nn.Linear(2, 2)
        if variant == "ignored":
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self.model, ["own", "norm.running_var"])
        if variant == "group":
            group = dist.new_subgroups(2)[0]
        options |= {"unused": {"find_unused_parameters": True}, "static": {"static_graph": True}}.get(variant, {})
        self.wrapper = DistributedDataParallel(self.model, process_group=group, **options)
        if variant == "half":
            self.wrapper.register_comm_hook(None, default_hooks.fp16_compress_hook)
        if variant == "low rank":
            state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
            self.wrapper.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        self.accumulate = 2 if variant == "accumulate" else 1
        self.clips = variant not in ("ignored", "sparse")
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9)
        inputs, labels = tensors(71)
        labels[::5] = -100
        data = TensorDataset(inputs, labels)
        self.sampler = DistributedSampler(data, dist.get_world_size(group), dist.get_rank(group))
        self.loader = DataLoader(data, 3 if variant == "accumulate" else 11, sampler=self.sampler)
        self.steps_itself = variant == "own step"
        torch.manual_seed(42 + rank)

    def learn(self, batch):
        loss = nn.functional.cross_entropy(self.wrapper(batch[0]), batch[1])
        (loss / self.accumulate).backward()
        return loss.detach()

    def update(self):
        if self.clips:
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def by_hand(self):
        for epoch in range(2):
            self.sampler.set_epoch(epoch)
            for number, batch in enumerate(self.loader, 1):
                with self.wrapper.no_sync() if number % self.accumulate else contextlib.nullcontext():
                    self.learn(batch)
                if number % self.accumulate == 0:
                    self.update()
        return self.result()

    def piped(self, *more):
        step = train_step(lambda module, batch: nn.functional.cross_entropy(module(batch[0]), batch[1]))
        if self.steps_itself:
            step = train_step(lambda module, batch: (self.learn(batch), self.update())[0])
            step.optimizer = self.optimizer
        else:
            step |= ts.Optimize(self.optimizer, accumulate=self.accumulate, clip_norm=0.5 if self.clips else None)
        ts.pipe(step, ts.Iteration(self.wrapper, self.loader), ts.Epoch(2), *more).run(verbose=False)
        return self.result()

    def result(self):
        return {name: x.detach().clone() for name, x in self.model.named_parameters()}, torch.rand(3)


def ported(variant, folder):
    Port(variant).piped(StopAt(3), ts.Checkpoint(folder / variant))
    resumed = Port(variant)
    return Port(variant).by_hand(), Port(variant).piped(), resumed.piped(ts.Checkpoint(folder / variant))


@pytest.mark.parametrize(
    ("ranks", "variants"),
    [
        (3, ["plain", "half", "unused", "own step"]),
        (2, ["low rank", "ignored", "sparse", "static"]),
        (4, ["group", "accumulate"]),
    ],
)
def test_a_port_has_the_bits_of_its_ddp_loop_also_after_a_resume(ranks, variants, tmp_path):
    for variant, of_ranks in results(ranks, ported, variants, tmp_path).items():
        for by_hand, piped, resumed in of_ranks:
            assert_equal(piped, by_hand, variant)
            assert_equal(resumed, by_hand, f"{variant}, resumed")


def shuffles_twice(name):
    torch.manual_seed(dist.get_rank())
    stage = ts.Iteration(None, DataLoader(torch.arange(12), 2, shuffle=True)) | ts.Collect()
    return [(train_step(lambda module, batch: batch) | stage)().tolist() for _ in range(2)]


def test_with_seeds_of_their_own_ranks_share_one_shuffle_and_get_a_new_one_in_each_run():
    first, second = results(2, shuffles_twice, ["once"])["once"]
    assert first == second and first[0] != first[1] and sorted(first[0]) == sorted(first[1]) == list(range(12))


class Experts(nn.Module):
    """Each rank has one expert, which serves the samples of all. ``how`` says what shows that."""

    def __init__(self, how, ranks):
        super().__init__()
        torch.manual_seed(0)
        self.first, weights = nn.Linear(4, 3), torch.randn(2, 3, 3)
        self.ranks, self.how = ranks, how
        own = [dist.get_rank()] if ranks > 1 else [0, 1]
        if how == "names":
            self.experts = nn.ParameterDict({f"e{number}": weights[number] for number in own})
        elif how == "marked" and ranks > 1:
            self.experts = nn.Parameter(weights[own])
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self, ["experts"])
        else:
            self.mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("ep",)) if ranks > 1 else None
            self.experts = nn.Parameter(distribute_tensor(weights, self.mesh, [Shard(0)]) if ranks > 1 else weights)

    def local(self):
        if self.how == "names":
            return torch.stack(list(self.experts.values()))
        return self.experts.to_local() if hasattr(self.experts, "to_local") else self.experts

    def forward(self, x):
        hidden = self.first(x).tanh()
        if self.ranks == 1:
            return sum(hidden @ expert for expert in self.local())
        served = torch.stack(collectives.all_gather(hidden)) @ self.local()[0]
        return collectives.all_reduce(served)[dist.get_rank()]


def with_experts(how, ranks, *more):
    model = Experts(how, ranks)
    ema = ts.EMA(model, 0.5)
    optimize = ts.Optimize(torch.optim.Adam(model.parameters(), 0.05, eps=1e-2), accumulate=2, clip_norm=0.3)
    step = train_step(lambda module, batch: nn.functional.cross_entropy(module(batch[0]), batch[1]))
    stage = step | optimize | ts.Iteration(model, ts.Batches(*tensors(20), batch_size=4 // ranks)) | ema
    ts.pipe(stage, ts.Epoch(2), *more).run(verbose=False, mesh=getattr(model, "mesh", None))
    return [x.detach() for x in (model.first.weight, model.local(), ema.module.local())]


def experts(how, folder):
    with_experts(how, 2, StopAt(3), ts.Checkpoint(folder / how))
    return with_experts(how, 2), with_experts(how, 2, ts.Checkpoint(folder / how))


def test_parameters_that_belong_to_one_rank_get_the_numbers_of_one_process(tmp_path):
    for how, of_ranks in results(2, experts, ["names", "marked", "DTensor"], tmp_path).items():
        shared, own, average = with_experts(how, 1)
        for rank, (unbroken, resumed) in enumerate(of_ranks):
            assert_equal(unbroken, [shared, own[[rank]], average[[rank]]], how, 1e-6)
            assert_equal(resumed, unbroken, how)
    for how in ("names", "DTensor"):
        assert_equal(ts.load(tmp_path / how, Experts(how, 1)).local(), with_experts(how, 1)[1], how, 1e-6)
    with pytest.raises(ts.CheckpointError, match="several ranks have saved a experts of their own"):
        ts.load(tmp_path / "marked", Experts("marked", 1))


def cached(module, batch):
    """As GradCache: the backward pass of the loss encodes the batch again, a chunk at a time."""
    with torch.no_grad():
        logits = module(batch[0])
    loss = nn.functional.cross_entropy(logits.requires_grad_(), batch[1])
    (slopes,) = torch.autograd.grad(loss, logits)

    @torch.enable_grad()
    def replay(scale):
        for chunk, slope in zip(batch[0].split(1), slopes.split(1), strict=True):
            module(chunk).backward(slope * scale)

    loss = loss.detach().requires_grad_()
    loss.register_hook(replay)
    return loss


def twice_under_checkpointing(module, batch):
    hidden = module[0](batch[0])
    for _ in range(2):
        hidden = checkpoint(module[1], hidden, use_reentrant=True)
    return nn.functional.cross_entropy(module[2](hidden), batch[1])


def looked_up(module, batch):
    rows = (batch[0].abs() * 3).long()
    hidden = module[0](rows).sum(1) + nn.functional.embedding(rows[:, 0], module[1].weight, sparse=True)
    return nn.functional.cross_entropy(module[2](hidden), batch[1])


def added_up(module, batch):
    """The table's gradient lies in the memory that the other layer's is computed from."""
    return nn.functional.cross_entropy(module[1](batch[0]) + module[0](batch[1]), batch[1])


def unusual_backward(name, ranks=2, *more):
    torch.manual_seed(0)
    kind, _, wrapper = name.partition(" in ")
    model = nn.Sequential(nn.Linear(4, 520), nn.Linear(520, 520), nn.Linear(520, 3))
    optimizers = [torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)]
    if kind == "looked_up":
        model = nn.Sequential(nn.Embedding(20, 5, sparse=True), nn.Linear(5, 20, bias=False), nn.Linear(5, 3))
        optimizers = [torch.optim.SparseAdam(model[:2].parameters(), 0.05, eps=1e-2)]
        optimizers.append(torch.optim.SGD(model[2].parameters(), 0.05))
    if kind == "added_up":
        model = nn.Sequential(nn.Embedding(3, 3, sparse=True), nn.Linear(4, 3))
        optimizers = [torch.optim.SGD(model.parameters(), 0.5)]
    given = DistributedDataParallel(model) if wrapper and ranks > 1 else model
    ema = ts.EMA(model, 0.5)
    step = train_step(lambda module, batch: globals()[kind](model, batch))
    stage = ts.Iteration(given, ts.Batches(*tensors(19), batch_size=4 // ranks))
    run = step | ts.Optimize(optimizers, accumulate=2 - (kind == "added_up"), clip_norm=0.5) | stage | ema | ts.Epoch(2)
    ts.pipe(run, *more).run(verbose=False)
    return whole_state(model), whole_state(ema.module)


def unusual_and_resumed(name, folder):
    unusual_backward(name, 2, StopAt(3), ts.Checkpoint(folder / name))
    return unusual_backward(name), unusual_backward(name, 2, ts.Checkpoint(folder / name))


def test_sparse_gradients_and_several_backward_passes_give_the_numbers_of_one_process(tmp_path):
    names = ["cached", "cached in DDP", "twice_under_checkpointing", "looked_up", "added_up in DDP"]
    for name, of_ranks in results(2, unusual_and_resumed, names, tmp_path).items():
        for unbroken, resumed in of_ranks:
            assert_equal(unbroken, unusual_backward(name, 1), name, 1e-6)
            assert_equal(resumed, unbroken, name)


def flat_shards(name, folder, ranks=2):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    if ranks > 1:
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=name == "original")
    before = [parameter.detach().clone() for parameter in model.parameters()]
    step = train_step(lambda module, batch: nn.functional.cross_entropy(module(batch[0]), batch[1]))
    optimize = ts.Optimize(
        torch.optim.SGD(model.parameters(), 0.5), accumulate=1 + (name == "accumulate"), clip_norm=0.2
    )
    run = step | optimize | ts.Iteration(model, ts.Batches(*tensors(18), batch_size=4 // ranks)) | ts.Epoch(2)
    try:
        ts.pipe(run, *[ts.Checkpoint(folder)] * (name == "save")).run(verbose=False)
    except ts.PipeError as error:
        return Raised(error), all(itertools.starmap(torch.equal, zip(before, model.parameters(), strict=True)))
    with torch.no_grad():
        return model(torch.eye(4))


def test_the_first_fsdp_trains_and_is_refused_where_it_cannot_be_right(tmp_path):
    found = results(2, flat_shards, ["flat", "original", "accumulate", "save"], tmp_path)
    for name in ("flat", "original"):
        assert_equal(found[name], [flat_shards(name, tmp_path, ranks=1)] * 2, name, 1e-6)
    for raised, is_unchanged in found["accumulate"] + found["save"]:
        assert "Use torch.distributed.fsdp.fully_shard" in raised.text and is_unchanged


class Normed(nn.Module):
    """Its loss reads a buffer that each batch moves, and its layer gets its weights in the first batch."""

    def __init__(self):
        super().__init__()
        self.layer = nn.LazyLinear(3)
        self.register_buffer("usual", torch.ones(()))

    def forward(self, batch):
        loss = nn.functional.cross_entropy(self.layer(batch[0]), batch[1])
        return loss / self.usual.lerp_(loss.detach(), 0.5).clone()


def lazy_and_normed(name, folder):
    def train(*more):
        torch.manual_seed(0)
        model = Normed()
        optimize = ts.Optimize(torch.optim.SGD(model.parameters(), 0.1), accumulate=3)
        stage = train_step(Normed.__call__) | optimize | ts.Iteration(model, ts.Batches(*tensors(28), batch_size=2))
        ts.pipe(stage, ts.Epoch(1), *more).run(verbose=False)
        return whole_state(model)

    train(StopAt(1), ts.Checkpoint(folder))
    return train(), train(ts.Checkpoint(folder))


def test_lazy_layers_are_alike_on_all_ranks_and_buffers_stay_a_ranks_own_inside_a_window(tmp_path):
    first, second = results(2, lazy_and_normed, ["once"], tmp_path)["once"]
    assert_equal([*first, *second], [first[0]] * 4, "lazy")


def after_a_run(name):
    """One rank has no batch in the second stage, which has the wrapper too."""
    port = Port(name)
    check = eval_step(lambda module, batch: module(batch).sum()) | ts.Iteration(port.wrapper, [torch.ones(2, 4)])
    step = train_step(lambda module, batch: (port.learn(batch), port.update())[0])
    step.optimizer = port.optimizer
    ({"train": step | ts.Iteration(port.wrapper, port.loader), "check": check} | ts.Epoch(1)).run(verbose=False)
    return port.by_hand()[0]


def test_the_scripts_ddp_still_averages_after_a_run():
    assert_equal(*results(2, after_a_run, ["plain"])["plain"], "the ranks")
