"""What a user's piece can say about itself, and that the engine takes none of its names."""

import abc
import copy
import dataclasses
import pickle
import re

import pytest
import schedulefree
import torch
from torch import nn

import torchsteps as ts
from tests.common import Check, Echo, Kit, Learn, StopAt, assert_same, linear, over, quiet, weights
from torchsteps.engine import protocols
from torchsteps.engine.running.wiring import WiresAround, WiresItself

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Clock(ts.Op):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def before_batches(self):
        self.seen.append((self.context.step, self.context.epoch, self.context.run_id))


def test_before_batches_sees_the_resumed_run_and_no_finished_one(tmp_path):
    seen = []
    for epochs in (1, 3):
        quiet(Kit().train() | ts.Epoch(epochs) | Clock(seen) | ts.Checkpoint(tmp_path))
    with pytest.warns(UserWarning, match="already finished"):
        quiet(Kit().train() | ts.Epoch(3) | Clock(seen) | ts.Checkpoint(tmp_path))
    assert seen == [(0, 0, seen[0][2]), (6, 1, seen[0][2])]


def test_before_batches_comes_in_the_order_of_the_pipe_and_knows_its_stage():
    seen = []

    class Note(ts.Op):
        def before_batches(self):
            seen.append(self.context.stage)

    class Last(Note):
        goes_last = True

    quiet({"a": over([1]) | Last(), "b": over([1]) | Note(), "c": over([1]) | Note()} | ts.Epoch(1))
    assert seen == ["b", "c", "a"]


def test_more_epochs_undo_the_best_weights_under_a_schedule_free_optimizer():
    def run(*epochs):
        kit = Kit(linear, schedulefree.AdamWScheduleFree)
        pipe = kit.train() | ts.Epoch(1) | (lambda r: {"x": r.epoch}) | ts.EarlyStop("x", 9, restore=epochs != (4,))
        for number in epochs:
            quiet(pipe, epochs=number)
        return kit.optimizer.state_dict()["state"]

    assert_same(run(2, 4), run(4))


class Journal(ts.Op):
    run_only = ("file", "__lines")

    def __init__(self, path, clone=copy.copy):
        super().__init__()
        self.path, self.clone, self.file = path, clone, None

    def setup(self):
        assert self.file is None
        self.file, self.__lines = open(self.path, "a"), torch.optim.SGD(linear().parameters())  # noqa: SIM115

    def forward(self, record):
        print(record.step, file=self.file)
        assert self.clone(self).file is None and not self.state_dict()

    def teardown(self):
        self.file.close()


class LongerJournal(Journal):
    run_only = ("more",)

    def setup(self):
        super().setup()
        self.more = (line for line in ())


def pickled(piece):
    return pickle.loads(pickle.dumps(piece))


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled])
@pytest.mark.parametrize("kind", [Journal, LongerJournal])
def test_what_lasts_for_one_run_is_not_copied_or_saved(tmp_path, kind, clone):
    run = over([1.0]) | ts.Epoch(1) | kind(tmp_path / "journal", clone=clone)
    quiet(run)
    assert run[kind].file is None and not hasattr(run[kind], "more")
    quiet(clone(run), epochs=2)
    assert (tmp_path / "journal").read_text() == "0\n0\n"


def test_it_is_dropped_after_an_error_too(tmp_path):
    run = over([1.0]) | ts.Epoch(1) | Journal(tmp_path / "journal", clone=None)
    with pytest.raises(TypeError):
        quiet(run)
    assert run[Journal].file is None


def test_what_lasts_for_one_run_cannot_be_made_in_init():
    class Early(ts.Op):
        run_only = ("lines",)

        def __init__(self):
            super().__init__()
            self.lines = []

    with pytest.raises(ts.PipeError, match=r"Early lists 'lines' in run_only.*setup"):
        Early()


@pytest.mark.parametrize(
    ("base", "value", "copied"),
    [
        (ts.Op, None, [False, True]),
        (ts.Op, "shared", [False, False]),
        (ts.Op, "copied", [True, True]),
        (ts.Op, "top left", [False, True]),
        (ts.Mean, "top left", [True, True]),
    ],
)
def test_placement(base, value, copied):
    piece = type("Own", (base,), {"placement": value})()
    assert [(left | piece)[-1] is not piece for left in (over([1]), over([1]) | ts.Epoch(1))] == copied


def test_a_misspelt_placement_is_refused():
    with pytest.raises(ts.PipeError, match=r"Own\.placement must be one of 'shared', 'copied'"):
        over([1]) | type("Own", (ts.Op,), {"placement": "copy"})()


def test_after_copy_is_called_on_the_copy_alone():
    class Own(ts.Op):
        placement = "copied"

        def after_copy(self):
            self.net = linear()

    piece = Own()
    assert (over([1]) | piece)[Own].net is not (over([1]) | piece)[Own].net and not hasattr(piece, "net")


def test_needs_records_and_watches_only():
    class Own(ts.Op):
        needs_records = watches_only = True

        def forward(self, value):
            raise AssertionError

    with pytest.raises(ts.PipeError, match="Own works on the records"):
        quiet(over([1.0]) | Own())
    assert quiet(over([1.0]) | ts.Epoch(1) | Own()).last == {"loss": 1}


def test_a_driver_can_refuse_what_is_on_its_left():
    class Picky(ts.Driver):
        def check_left(self, pieces):
            raise ts.PipeError(" ".join(type(piece).__name__ for piece in pieces))

    with pytest.raises(ts.PipeError, match=r"^Echo Learn Select$"):
        {"a": Echo(), "b": Learn() | ts.Select(0)} | Picky()


class Smoothed(ts.steps.Train):
    def __init__(self, amount):
        super().__init__()
        self.amount = amount

    def forward(self, module, batch):
        return module(batch[0]).square().mean()

    def resume_settings(self):
        return {"amount": self.amount}


def test_a_resume_compares_a_pieces_own_settings(tmp_path):
    def run(amount, epochs, **options):
        kit = Kit()
        stage = Smoothed(amount) | ts.Optimize(kit.optimizer) | ts.Iteration(kit.model, kit.data)
        return quiet(stage | ts.Epoch(epochs) | ts.Checkpoint(tmp_path, **options))

    run((0.5, float("nan")), 1)
    assert run(torch.tensor([0.5, float("nan")]), 2).resumed_from
    with pytest.raises(ts.CheckpointError, match=r"Smoothed: amount was .*, and is now 0\.2"):
        run(0.2, 3)
    with pytest.raises(ts.PipeError, match=r"Smoothed\.resume_settings must return"):
        run(object(), 3)
    with pytest.warns(UserWarning, match="amount was"):
        assert len(run(0.2, 3, resume="force").history["loss"]) == 3


class Climb(ts.Updater):
    """Keeps a random move if it lowers the loss."""

    def __init__(self, model):
        super().__init__()
        self.weights = list(model.parameters())

    def trained_parameters(self):
        return self.weights

    def forward(self, module, batch):
        output = self.body(module, batch)
        climb(self.weights, output[0], lambda: self.body(module, batch)[0])
        self.context.count_step(output[0])
        return output


@torch.no_grad()
def climb(parameters, loss, evaluate):
    before = [parameter.clone() for parameter in parameters]
    for parameter in parameters:
        parameter += torch.randn_like(parameter) / 10
    for parameter, value in zip(parameters, before, strict=True) if evaluate() > loss else ():
        parameter.copy_(value)


def test_a_users_updater_trains_as_the_plain_loop_and_resumes(tmp_path):
    plain, calls = Kit(linear), []
    for batch in (batch for _ in range(2) for batch in plain.data):
        climb(list(plain.model.parameters()), plain.loss(batch), lambda batch=batch: plain.loss(batch))
    for stop in (5, 0):
        kit = Kit(linear)
        logger = ts.Logger(
            callbacks=[ts.Callback(lambda _, on=on: calls.append(on), on) for on in ("batch_end", "validation_end")]
        )
        run = Check(kit.criterion) | Climb(kit.model) | ts.Iteration(kit.model, kit.data) | ts.Epoch(2) | logger
        report = quiet(run | StopAt(stop) | ts.Checkpoint(tmp_path))
    assert_same(weights(kit.model), weights(plain.model))
    assert list(report.progress) == ["train"] and len(report.state_loss_map) == 12 and calls == ["batch_end"] * 12


def test_an_updater_is_held_to_the_rules_of_optimize():
    kit = Kit(linear)
    with pytest.raises(ts.PipeError, match="Climb follows Optimize"):
        Learn() | ts.Optimize(kit.optimizer) | Climb(kit.model)
    with pytest.warns(UserWarning, match=r"in no optimizer.*module\.bias"):
        climber = Climb(kit.model)
        del climber.weights[1]
        (Check(kit.criterion) | climber | ts.Iteration(kit.model, kit.data)).check(verbose=False)
    with pytest.raises(ts.PipeError, match="Lazy is an Updater with no trained_parameters"):
        quiet(Echo() | type("Lazy", (ts.Updater,), {"forward": Climb.forward})() | ts.Iteration(kit.model, kit.data))


def test_an_updater_is_told_of_float16():
    told = []

    class Scaled(Climb):
        def use_scaler(self, options):
            told.append(options)

    kit = Kit(linear)
    step = Check(kit.criterion) | ts.Autocast(torch.float16, init_scale=8.0)
    quiet(step | Scaled(kit.model) | ts.Iteration(kit.model, kit.data))
    assert told == [{"init_scale": 8.0}]


BASES = {
    ts.Op: (),
    ts.Accumulator: (),
    ts.Driver: (),
    ts.Updater: (),
    ts.steps.Train: (None, "cpu"),
    ts.Monitor: (),
    ts.Optimize: (torch.optim.SGD(linear().parameters()),),
    ts.Search: (ts.SPSA(linear().parameters()),),
    type("Own", (ts.writers.Writer,), {"write": print}): (),
}


@pytest.mark.parametrize("base", BASES, ids=lambda base: base.__name__)
def test_a_class_to_subclass_takes_one_name_with_an_underscore(base):
    names = set(dir(base(*BASES[base]))) - set(dir(nn.Module()))
    assert {name for name in names if re.fullmatch(r"_[a-z]\w*", name)} == {"_torchsteps"}


NAMES = "_label _kind _given _wake _body _items _pieces _arguments _state _call _device _session _seen _name _trained"
PROTOCOL = "placement run_only needs_records watches_only repeats after_copy before_batches check_left resume_settings"


def test_a_users_methods_may_have_the_names_of_internal_ones(tmp_path):
    def refuse(*args):
        raise AssertionError("This method is the user's.")

    ours = [*vars(protocols).values(), WiresItself, WiresAround]
    classes = [item for item in ours if isinstance(item, type) and item.__module__.startswith("torchsteps.")]
    methods = {name: refuse for item in classes for name in vars(item) if not name.startswith("_")}
    driver = type("OwnDriver", (ts.Driver,), {**methods, "forward": lambda self, *args: self.body(*args)})
    op = type("OwnOp", (ts.Op,), methods)
    kit = Kit()
    stage = Learn(kit.criterion) | ts.Optimize(kit.optimizer) | driver() | ts.Iteration(kit.model, kit.data) | op()
    run = stage | ts.Epoch(1) | op() | ts.EarlyStop("loss", 5) | ts.Checkpoint(tmp_path, keep_every=1)
    quiet(run)

    assert len(run.run(epochs=2, verbose=False).history["loss"]) == 2 and run.seek(1) is not None
    assert "OwnOp()" in repr(run)


@pytest.mark.parametrize("value", [3, "shared", nn.Identity()], ids=["number", "text", "module"])
def test_a_users_attributes_may_have_any_name(tmp_path, value):
    names = [*NAMES.split(), *PROTOCOL.split(), "kind", "label", "wire_into", "wire_around", "trained_parameters"]
    names = ["placement", "repeats", *NAMES.split()] if isinstance(value, nn.Module) else names

    def own(base, *args, **methods):
        piece = type(f"Own{base.__name__}", (base,), methods)(*args)
        for name in names:
            setattr(piece, name, value)
        return piece

    plain, kit, rows = Kit(), Kit(), []
    stage = (
        own(Learn, kit.criterion)
        | own(ts.Optimize, kit.optimizer)
        | own(ts.Driver, forward=lambda self, *args: self.body(*args))
        | ts.Iteration(kit.model, kit.data)
        | own(ts.Op)
    )
    writer = own(ts.writers.Writer, write=lambda self, entry: rows.append(entry.step))
    run = stage | ts.Epoch(2) | own(ts.Monitor) | writer | ts.Checkpoint(tmp_path)
    state = torch.get_rng_state()
    run.check(verbose=False)
    history = quiet(run).history
    torch.set_rng_state(state)
    assert history == quiet(plain.train() | ts.Epoch(2)).history and rows == [6, 12]
    assert "OwnOp()" in repr(run) and "OwnDriver" in run._repr_html_()
    pieces = [piece for piece in run.modules() if type(piece).__name__.startswith("Own")]
    assert len(pieces) == 6 and all(getattr(piece, name) is value for piece in pieces for name in names)


def test_a_piece_may_be_a_dataclass_or_abstract():
    @dataclasses.dataclass(eq=False)
    class Scale(ts.Op, abc.ABC):
        factor: int

        def __post_init__(self):
            super().__init__()

        def forward(self, value):
            return value * self.factor

    assert list(over([1, 2]) | Scale(3)) == [3, 6]
