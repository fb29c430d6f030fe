"""Every name that a checkpoint or a run's folder holds. ``docs/format.md`` describes the files.

Released files must keep opening, so no string here may change. The code around them may be renamed freely.
"""

from collections.abc import Mapping
from typing import Any


class Fields:
    """The keys of a saved dict that is written and read as a whole."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def pack(self, *values: Any) -> dict[str, Any]:
        return dict(zip(self.names, values, strict=True))

    def unpack(self, saved: Mapping[str, Any]) -> list[Any]:
        return [saved[name] for name in self.names]


class File:
    RUN, LOCK, CONFIG, PARTIAL = "run.json", ".lock", "config.json", ".partial-"
    CHECKPOINT, CHECKPOINT_PATTERN = "checkpoint-{:06d}-step-{}", r"checkpoint-(\d+)-step-\d+"
    MANIFEST, STATE, RANK, HISTORY, SHARDS = "manifest.json", "state.pt", "rank-{}.pt", "history", "shards"
    CSV, JSONL, TENSORBOARD = "metrics.csv", "metrics.jsonl", "tensorboard"
    JOURNAL, STARTS, UNANNOUNCED = "history/journal.f64", "starts.json", ".on-save"
    IF_TAKEN = "torchsteps-{}"  # the name of RUN or CONFIG, if the user has a file of that name


class Manifest:
    FORMAT, RUN_ID, RANKS, EPOCH, STEP, METRICS = "format", "run_id", "ranks", "epoch", "step", "metrics"
    STOP_REASON, FINITE, BEST, IS_BEST, STAGES = "stop_reason", "finite", "best", "is_best", "stages"
    MODULES, EXPERIMENT, SETTINGS, FILES, SHA256 = "modules", "experiment", "settings", "files", "sha256"
    SCHEDULES, SEED, DATA_SAMPLES, NEW_DATA, BEST_SINCE = "schedules", "seed", "data_samples", "new_data", "best_since"
    FROZEN, MILESTONE, PARENT, ADDED_STAGES, TURN = "frozen", "milestone", "parent", "added_stages", "turn"
    FINISHED = "finished"
    OTHER_WEIGHTS = "other_weights"  # which of State.BEST_WEIGHTS and State.WITNESS the state file has


class State:
    """The parts of ``state.pt``."""

    RUN, PIECES, OBJECTS, PARAMETERS, METRICS = "run", "pieces", "objects", "parameters", "metrics"
    MODULES, SWITCHES, PROGRESS = "modules", "switches", "progress"
    ATTRIBUTES, FORMS, GRADIENTS, DEVICES = "attributes", "forms", "gradients", "devices"
    BEST_WEIGHTS, WITNESS = "best_weights", "witness"


class Tag:
    """How values are marked that ``torch.load(weights_only=True)`` would refuse."""

    TYPE, VALUE = "__type__", "value"
    INT, INTS, BYTES, RANGE, PATH, DATETIME, NUMPY = "int", "ints", "bytes", "range", "Path", "datetime", "numpy"
    DICT, COUNTER, DEFAULTDICT, ORDERED_DICT = "dict", "Counter", "defaultdict", "OrderedDict"
    DEQUE, SET, FROZENSET, SHARD = "deque", "set", "frozenset", "shard"


class Packed:
    """How the values of plain attributes are marked."""

    ENTRY, KNOWN, METHOD, PLAIN, TUPLE, FROZENSET, ENUM = "@", "known", "method", "plain", "tuple", "frozenset", "enum"
    TENSOR, SMALL_TENSOR, ARRAY, OBJECT_ARRAY, SCALAR = "tensor", "small", "array", "objects", "scalar"
    GENERATOR, BYTEARRAY, NAMED_TUPLE, OBJECT = "generator", "bytearray", "namedtuple", "object"
    TABLE, VIEW = "table", "view"
    TORCH, PYTHON, LEGACY_NUMPY = "torch", "python", "RandomState"  # generators; NumPy's others go by their class
    SET, BUFFER, OPTIONAL, DELETE, FILL = "set", "buffer", "optional", "delete", "fill"  # what the run did


class Setting:
    """What a resume compares, besides the arguments of optimizers and schedulers."""

    CLASS, TENSORS, LAZY, BATCHES, BATCH_SIZE = "class", "tensors", "lazy", "batches", "batch size"
    ACCUMULATE, LENGTH_IN_BATCHES, LENGTH_IN_SAMPLES = "accumulate", "data length in batches", "data length in samples"
    RATES, LIMIT = "rates", "limit"


class Layout:
    """What a stage has learnt of its batches."""

    KEY, SAMPLES, FIELDS, TIME_FIRST = "layout", "samples", "fields", "time first"


class Random:
    PYTHON, TORCH, NUMPY, DEVICES = "python", "torch", "numpy", "devices"
    HOME = "home"  # the index of the device that the run was on


class Stage:
    """Parts of the name under which the result of a finished stage is kept, and the kinds of such a result."""

    EPOCH, BEFORE_FIRST_EPOCH, NESTED = "epoch", "first", "aside"
    NAMED, VALUE, NOTHING = "named", "value", "nothing"
    LOST = "{}\n\0lost"  # beside a result: the names of its values that could not be saved
    LAST, GENERATORS, RESULT = "last", "generators", "result"  # what runs once more at the end


# State is named after the class of its piece and the attribute that holds it. Public classes and attributes never
# change their names. These are the internal ones.
class Piece:
    FUNCTION, METRIC = "Function", "Metric"
    TRAIN_STEP, EVAL_STEP, SEARCH_STEP = "TrainStep", "EvalStep", "SearchStep"


ATTRIBUTES = ("module", "criterion", "optimizer", "optimizers", "scheduler", "schedulers", "metric", "function")
EXTRA_STATE, METRIC_STATES, BRANCH = "_extra_state", "_metric_states", "[{}]"

OUTSIDE = "outside"  # begins the names of what code reaches by a variable, and of what Checkpoint(also=) names
PACK = Fields("tree", "bytes", "tensors", "others")
ATTRIBUTE_STATE = Fields("pack", "pieces")
DEVICES = Fields("home", "places")
SCHEDULE = Fields("total", "position", "steps", "sums", "settings")

STARTS = Fields(Manifest.FORMAT, "starts")
START = Fields("run_id", "time", "step", "length", "command", "git", "versions", "device", "ranks", "pieces", "config")
LENGTH = Fields("epochs", "steps")
GIT = Fields("commit", "dirty")
PARENT = Fields("folder", "checkpoint", Manifest.RUN_ID, Manifest.STEP, "changes")

UNSAVED = "unsaved"  # in File.RUN, until the run has its first checkpoint
BEST = Fields("name", "mode", "value")
MODULE_ENTRY = Fields("file", "same_as", "in_state")
FILE_ENTRY = Fields("bytes", "sha256")

RUN_HISTORY, RUN_STAGES, RUN_RANDOM, BLOCKS = "history", "done", "random", "blocks"
RUN = Fields("run_id", "seed", "epoch", "step", "step_at_epoch", "opened", "ended", RUN_HISTORY, RUN_STAGES, RUN_RANDOM)
RUN_CLOSED, RUN_RECOVERY = "closed", "recovery"
RECOVERY = Fields("actions", "gaps", "tries", "furthest")
ACTION = Fields("step", "stage", "batches", "action", "cause")
GUARD = Fields("losses", "rows", "turns", "settled", "buffers")
GENERATORS = Fields("own", "shared", "ranks")
HISTORY = Fields("records", "types", "others", "tails", BLOCKS)
LOSS_COLUMN, COLUMNS, COLUMN_TYPES = "losses", ("values", "steps", "epochs", "records"), ("bool", "int", "float")
COMPLEX_PART = "complex"  # one more type of a column

POSITION = Fields(
    "in_pass", "data_over", "aside_due", "turn", "done", "stepped", "in_turn", "progress", "feed", "losses"
)
LOSSES, BARE_TENSORS = POSITION.names[-1], "tensors"
CURSOR = Fields("cycle", "taken", "before", "stride", "batch_size", "seed", "opening", "marks", "source")
DATA, DATA_POSITION = "data", "position"
DATA_ATTRIBUTES, BATCH_PRINTS = "attributes", "prints"
OF_THE_FUNCTION = "generators"
CYCLE_START = Fields("own", "shared", DATA)

OPTIMIZE_WINDOW, SCHEDULE_TOTAL, SCHEDULE_ORIGINAL = "window", "total", "original"
OPTIMIZE = Fields(OPTIMIZE_WINDOW, "scaler", "orphans", "training")
OPTIMIZE_SETTINGS = Fields(Setting.ACCUMULATE, "clip_norm", "clip_value")
WINDOW = Fields("turns", "size", "unit", "losses", "gradients")
PLANNED_SCHEDULER = Fields(SCHEDULE_TOTAL, "steps", SCHEDULE_ORIGINAL, "scheduler")
SEARCHER = Fields("seed", "search")
SPSA = Fields("drawn", "last")
ASK_TELL = Fields("start", "told", "task", "level", "mark", "budget")

WEIGHTED_SUM = Fields("sum", "weight", "values", "weights")
UNIT, SAMPLES = "counted_in", "samples"  # beside a weighted sum or a window
TOTAL = Fields("tallies", "turns")
SECONDS = "seconds"
METRIC, METRIC_UPDATED = Fields("held"), "updated"
METRIC_GROWTH, METRIC_EARLIER, METRIC_SHARE = "growth", "earlier", Fields("states", "growth")
TORCHMETRIC = Fields("updates", "state")
EARLY_STOP = Fields("best", "waited", "best_weights", "last_weights")
EARLY_STOP_MODE, WITNESS = "mode", Fields("step", "weights")
EMA, EMA_PRECISE = Fields("steps"), "precise"

LOG_RECORD, LOG_RUN_ID, CONFIG_SEED = "record", "run_id", "seed"
LOG_ROW = Fields(LOG_RECORD, "epoch", "step")
LOG_LABEL = Fields(LOG_RUN_ID, "hyperparameters")
MLFLOW_RUN_TAG, MLFLOW_SENT_TAG = "torchsteps.run_id", "torchsteps.sent"
MLFLOW_SENT = Fields("before", "after", "proof")
WANDB_PLACE = Fields("torchsteps/run_id", "torchsteps/record", "torchsteps/epoch", "torchsteps/step")
WANDB_JOURNAL, WANDB_ROW = "torchsteps-{}.jsonl", Fields("index", "epoch", "step", "texts", "histograms", "images")
