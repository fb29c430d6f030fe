"""Two small MLPs, where a library's own cost shows most."""

from functools import partial

from . import peers, tasks
from . import train_by_hand as by_hand
from . import train_with_peers as with_peers
from . import train_with_torchsteps as with_torchsteps
from .markdown import race_table
from .outcomes import DIFFERENT, Outcome, note, verdict
from .terminal import terminal
from .timing import race, timed

CASES = {"A": (tasks.mnist_mlp, 95), "B": (tasks.digits_mlp, 45)}  # with the seconds that each may take
LABELS = {
    "hand": "hand loop",
    "control": "hand loop again (control)",
    "ts": "torchsteps, same loader and optimizer",
    "ts-bar": "torchsteps, same, with the bar on",
    "ts-batches": "torchsteps, `ts.Batches`",
    "ts-fused": "torchsteps, fused Adam",
    "ts-both": "torchsteps, `ts.Batches` and fused Adam",
    "ts-trainer": "`Trainer().train` (bar on, no accuracy)",
    "tuned": "tuned hand loop",
    **peers.LABELS,
}
TARGETS = {"ts": 1.0, "ts-bar": 1.05, "ts-both": 0.58, "ts-trainer": 0.6}
FUSED = ("ts-fused", "ts-both", "ts-trainer", "tuned")


def measure(settings):
    results = {}
    with terminal() as screen:
        contestants = settings.contestants(_everyone(screen), "hand")
        for case, (make, seconds) in CASES.items():
            if settings.wants(case):
                results[case] = compare(make(settings.quick), contestants, settings, seconds)
    return results


def compare(task, contestants, settings, seconds):
    """Race functions that train a model on the task, and check what each of their runs reaches."""

    def train(function):
        model = task.model()
        took, metrics = timed(function, model, task)
        return took, Outcome.of(model, metrics)

    plain, fused, verdicts = train(by_hand.ordinary)[1], train(by_hand.tuned)[1], {}

    def turn(name):
        took, outcome = train(contestants[name])
        # Fused Adam rounds otherwise: it must equal the fused hand loop, and be close to the ordinary one.
        text = verdict(outcome, fused if name in FUSED else plain, exact=True)
        note(verdicts, name, text if text.startswith(DIFFERENT) else verdict(outcome, plain, exact=False))
        return took

    turns = {name: partial(turn, name) for name in contestants}
    rounds = race(turns, settings, seconds, close=("hand", "control", "ts", "ts-bar"))
    return {"title": str(task), "rounds": rounds, "verdicts": verdicts}


def _everyone(screen):
    return {
        "hand": by_hand.ordinary,
        "control": by_hand.ordinary,
        "ts": with_torchsteps.pipe,
        "ts-bar": partial(with_torchsteps.pipe, screen=screen),
        "ts-batches": partial(with_torchsteps.pipe, batches=True),
        "ts-fused": partial(with_torchsteps.pipe, fused=True),
        "ts-both": partial(with_torchsteps.pipe, batches=True, fused=True),
        "ts-trainer": partial(with_torchsteps.trainer, screen=screen),
        "tuned": by_hand.tuned,
        **{name: getattr(with_peers, name) for name in peers.LABELS},
    }


def tables(results):
    return [race_table(result, LABELS, TARGETS) for result in results.values()]
