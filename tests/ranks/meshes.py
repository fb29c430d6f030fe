"""One small language model under each kind of parallelism, and the plain loop that all of them must match."""

import copy
import dataclasses
import functools
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset

import torchsteps as ts
from tests.forking import on_ranks
from tests.resuming import StopAt

WORDS, WIDTH, LENGTH, BATCH = 11, 8, 4, 2
DECAY, CLIP = 0.8, 0.4


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(self.up(self.norm(x)).tanh()))


class Net(nn.Module):
    """A stage of a pipeline keeps some of the layers, under the same names."""

    def __init__(self, dropout=0.0, sparse=False):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH, sparse=sparse)
        self.blocks = nn.ModuleDict({str(number): Block(dropout) for number in range(2)})
        self.head = nn.Linear(WIDTH, WORDS)
        self.double()

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for block in self.blocks.values():
            x = block(x)
        return self.head(x).clone() if self.head else x  # FSDP warns of a view.


def cross_entropy(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Learn(ts.steps.Train):
    def forward(self, module, batch):
        return cross_entropy(module(batch[0]), batch[1])


class Check(ts.steps.Eval):
    forward = Learn.forward


class Staged(ts.steps.Step):
    def __init__(self, part, mesh, gradient):
        super().__init__(None, gradient)
        stage = PipelineStage(part, mesh["pp"].get_local_rank(), 2, torch.device("cpu"), group=mesh.get_group("pp"))
        self.schedule, self.is_first = Schedule1F1B(stage, 2, loss_fn=cross_entropy), stage.is_first

    def forward(self, module, batch):
        run, losses = self.schedule.step if self.gradient else self.schedule.eval, []
        if self.is_first:
            return run(batch[0])
        run(target=batch[1], losses=losses)
        return torch.stack(losses).mean()


# The dimensions of each mesh. "dp" is left to torchsteps, and FSDP gets "replicate" and "shard".
KINDS = {
    1: {"plain": {}},
    2: {
        "plain": {"dp": 2},
        "tp": {"tp": 2},
        "sequence": {"sp": 2},
        "fsdp": {"shard": 2},
        "pp": {"pp": 2},
        "zero": {"dp": 2},
        "ddp": {"dp": 2},
    },
    4: {
        "plain": {"dp": 4},
        "dp+tp": {"dp": 2, "tp": 2},
        "fsdp+tp": {"shard": 2, "tp": 2},
        "fsdp+sequence": {"shard": 2, "sp": 2},
        "hsdp": {"replicate": 2, "shard": 2},
        "hsdp+tp": {"replicate": 2, "shard": 1, "tp": 2},
        "dp+fsdp": {"dp": 2, "shard": 2},
        "pp+dp": {"pp": 2, "dp": 2},
        "pp+tp": {"pp": 2, "tp": 2},
        "pp+fsdp": {"pp": 2, "shard": 2},
        "zero": {"dp": 4},
        "ddp": {"dp": 4},
    },
}


@functools.cache
def mesh_of(*dimensions):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    names, sizes = zip(*dimensions, strict=True)
    return init_device_mesh("cpu", sizes, mesh_dim_names=names)


def spread(model, dimensions):
    """Returns the mesh."""
    mesh = mesh_of(*dimensions.items())
    if "pp" in dimensions:
        own = mesh["pp"].get_local_rank()
        del model.blocks[str(1 - own)]
        setattr(model, "embed" if own else "head", None)
    for block in model.blocks.values():
        if "tp" in dimensions:
            parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        if "sp" in dimensions:
            plan = {"norm": SequenceParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh["sp"], plan)
            block.norm.register_forward_pre_hook(functools.partial(_cut_the_sequence, mesh["sp"]), prepend=True)
    if "shard" in dimensions:
        over = mesh["replicate", "shard"] if "replicate" in dimensions else mesh["shard"]
        for module in (*model.blocks.values(), model):
            fully_shard(module, mesh=over)
    return mesh


def _cut_the_sequence(mesh, module, inputs):
    whole = torch.distributed.tensor.DTensor.from_local(inputs[0], mesh, [Replicate()])
    return whole.redistribute(placements=[Shard(1)])


@dataclasses.dataclass(frozen=True)
class Job:
    kind: str = "plain"
    ranks: int = 1
    accumulate: int = 2
    samples: int = 22
    epochs: int = 2
    dropout: float = 0.0
    batch: int = BATCH
    is_padded: bool = True  # A schedule takes the mean of its microbatches' means, so it needs equal ones.

    @classmethod
    def of(cls, kind, ranks, **options):
        return cls(kind, ranks, **{"is_padded": "pp" not in kind, **options})

    @property
    def dimensions(self):
        return KINDS[self.ranks][self.kind]

    @property
    def shares(self):
        sizes = [size for name, size in self.dimensions.items() if name in ("dp", "replicate", "shard")]
        return functools.reduce(int.__mul__, sizes, 1)

    def data(self, samples, batch, shuffle):
        generator = torch.Generator().manual_seed(samples)
        inputs, targets = torch.randint(WORDS, (2, samples, LENGTH), generator=generator)
        if self.is_padded:
            targets[:, 1:][torch.rand(samples, LENGTH - 1, generator=generator) < 0.4] = -100
        return DataLoader(TensorDataset(inputs, targets), batch, shuffle)

    def build(self):
        """The pipe, its model and its average."""
        ts.seed(0)
        model = given = Net(self.dropout)
        mesh = spread(model, self.dimensions) if self.dimensions else None
        ema = ts.EMA(model, DECAY)
        if self.kind == "ddp":
            given = nn.parallel.DistributedDataParallel(model)
        if self.kind == "zero":
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.03)
        else:
            optimizer = torch.optim.AdamW(model.parameters(), 0.03)
        learn, check = Learn(), Check()
        if "pp" in self.dimensions:
            learn, check = Staged(model, mesh, True), Staged(ema.module, mesh, False)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        optimize = ts.Optimize(
            optimizer, accumulate=self.accumulate, clip_norm=CLIP, scheduler=scheduler, log=["grad_norm"]
        )
        train = learn | optimize | ts.Iteration(given, self.data(self.samples, self.batch, shuffle=True)) | ema
        valid = check | ts.Iteration(ema.module, self.data(6, self.batch, shuffle=False))
        ts.seed(1)
        return {"train": train, "valid": valid} | ts.Epoch(self.epochs), model, ema.module

    def run(self, folder=None, stop=None, more=(), **options):
        pipe, model, average = self.build()
        saving = [StopAt(stop), ts.Checkpoint(folder, **options)] if folder else []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            report = ts.pipe(pipe, *more, *saving).run(verbose=False)
        found = {"weights": whole_state(model), "average": whole_state(average), "history": dict(report.history)}
        said = [str(one.message) for one in caught if issubclass(one.category, UserWarning)]
        return found | {"said": said, "is_resumed": bool(report.resumed_from)}

    def by_hand(self):
        """One process, whose batch is that of a whole update."""
        ts.seed(0)
        model = Net()
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
        optimizer = torch.optim.AdamW(model.parameters(), 0.03)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        loader = self.data(self.samples, self.batch * self.shares * self.accumulate, shuffle=True)
        history = {"train/grad_norm": [], "valid/loss": []}
        ts.seed(1)
        for _ in range(self.epochs):
            for inputs, targets in loader:
                cross_entropy(model(inputs), targets).backward()
                history["train/grad_norm"].append(nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                average.update_parameters(model)
            for inputs, targets in self.data(6, 6, shuffle=False):
                history["valid/loss"].append(cross_entropy(average(inputs), targets).item())
        return {"weights": whole_state(model), "average": whole_state(average.module), "history": history}


def whole_state(module):
    state = module.state_dict()
    return {key: x.full_tensor() if hasattr(x, "full_tensor") else copy.deepcopy(x) for key, x in state.items()}


def assert_close(of_ranks, expected, what=""):
    """Together the ranks have all the weights, and each has the history."""
    for found in of_ranks:
        assert isinstance(found, dict), f"{what}: {of_ranks}"
        for part in ("weights", "average"):
            wanted = {key: expected[part][key] for key in found[part]}
            torch.testing.assert_close(found[part], wanted, rtol=0, atol=1e-9, msg=lambda text: f"{what}: {text}")
        for name, values in expected["history"].items():
            torch.testing.assert_close(
                found["history"][name], values, rtol=1e-6, atol=0, msg=lambda text, name=name: f"{what}, {name}: {text}"
            )
    assert {key for found in of_ranks for key in found["weights"]} == expected["weights"].keys(), what


def assert_same(of_ranks, expected_of_ranks, what=""):
    for found, expected in zip(of_ranks, expected_of_ranks, strict=True):
        assert isinstance(found, dict), f"{what}: {of_ranks}"
        for part in ("weights", "average"):
            torch.testing.assert_close(found[part], expected[part], rtol=0, atol=0, msg=lambda text: f"{what}: {text}")
        assert found["history"] == expected["history"], what
        assert not found["said"], f"{what}: {found['said']}"


def each(function, names, *arguments):
    dist.init_process_group("gloo")
    with warnings.catch_warnings(action="error", category=UserWarning):
        return {name: function(name, *arguments) for name in names}


def results(ranks, function, names, *arguments):
    """For each name, what the ranks have found."""
    found = on_ranks(ranks, each, function, names, *arguments)
    assert not (failures := [own for own in found if not isinstance(own, dict)]), failures
    return {name: [own[name] for own in found] for name in names}


def assert_equal(found, expected, what, tolerance=0.0):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance, msg=lambda text: f"{what}: {text}")
