"""Watching the Python of a step as it runs, for what a replay would leave out."""

import dis
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..drivers.iteration import loss_functions
from ..drivers.optimize import own_backward
from ..engine.context.context import Context
from ..engine.pieces.piece import Piece
from ..state import packages
from ..support import loss_counts
from ..support.call_watching import calls_told_to

BY_STEP = "For a number that follows the step, use self.context.by_step(lambda step: ...)"
TO_AN_OP = "Return what it needs, or give that to self.context.log, and do the rest in an op after Iteration"
NO_CURE = "Take Capture out of the pipe"
_ONCE = "Make those numbers once, outside the step"
_NAMING = ("LOAD", "STORE")
_STEADY = {"epoch", "epochs", "stage", "weight", "device", "rank", "world_size", "dry", "run_id"}
_OUTSIDE = {"time", "datetime", "io", "posix", "nt", "socket", "thread", "queue", "sqlite3", "subprocess"}
_READS_VALUES = {"tolist", "numpy", "data_ptr"}
_CONTEXT_FILE, _GET_CONTEXT = Context.log.__code__.co_filename, vars(Piece)["context"].fget.__code__
# Their code is no part of a step.
_OBSERVERS = {module.__file__ for module in (loss_counts, loss_functions, own_backward)}


class Refusal(Exception):
    """Why a step is not replayed. ``cause`` goes on from "the step"."""

    def __init__(self, cause: str, cure: str, line: str | None = None) -> None:
        super().__init__(cause)
        self.cause, self.cure, self.line = cause, cure, line


def _module_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def users_line(frame: types.FrameType | None) -> str | None:
    """The innermost line that is not Python's, torch's or ours. If it is in another file, the step's own line too."""
    places = []
    while frame is not None and not _module_of(frame).endswith("capture.replayer"):
        if not packages.is_given(_module_of(frame)):
            places.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    if not places:
        return None
    (file, line), (steps_file, steps_line) = places[0], places[-1]
    return f"{file}:{line}" if file == steps_file else f"{file}:{line}, reached from {steps_file}:{steps_line}"


def _called_by_user(frame: types.FrameType | None) -> str | None:
    """The function of Python or torch through which that line has come to this frame."""
    name = None
    while frame is not None and packages.is_given(_module_of(frame)):
        name, frame = frame.f_code.co_qualname, frame.f_back
    return name


def _modules_of(owner: Any) -> list[str]:
    """Where a built-in function comes from, given the module, class or object that it is bound to."""
    if isinstance(owner, types.ModuleType):
        return [owner.__name__.lstrip("_")]
    kind = owner if isinstance(owner, type) else type(owner)
    return [str(base.__module__).lstrip("_") for base in kind.__mro__]


class CodeWatch:
    """Notes the code that runs.

    Attributes:
        codes: Each code object that has run, with its globals.
        context: What that code has read of the context.
        refusal: The first thing that it did which no replay can do.
    """

    def __init__(self) -> None:
        self.codes: dict[types.CodeType, dict[str, Any]] = {}
        self.context: set[str] = set()
        self.refusal: Refusal | None = None
        self.rewinds: Refusal | None = None  # It matters only if the step draws.
        self._schedule: types.FrameType | None = None  # that of by_step, whose function runs in every batch

    @contextmanager
    def on(self) -> Iterator[None]:
        one_thread = torch.autograd.set_multithreading_enabled(False)  # Or a device's hooks would run in another.
        with one_thread, calls_told_to(self._see):
            yield

    def refuse(self, cause: str, cure: str, frame: types.FrameType | None) -> None:
        self.refusal = self.refusal or Refusal(cause, cure, users_line(frame))

    def _see(self, frame: types.FrameType, event: str, function: Any) -> None:
        if event == "call":
            code = frame.f_code
            if code.co_filename == _CONTEXT_FILE:
                self._see_context(frame)
            elif code not in self.codes and self._schedule is None and code.co_filename not in _OBSERVERS:
                self.codes[code] = frame.f_globals
                self._see_code(frame)
        elif event == "c_call" and not _module_of(frame).startswith("torchsteps."):
            self._see_builtin(frame, function)
        elif event == "return" and frame is self._schedule:
            self._schedule = None

    def _see_context(self, frame: types.FrameType) -> None:
        if frame.f_back is None or frame.f_back.f_code.co_filename == _CONTEXT_FILE:
            return
        name = frame.f_locals["name"] if frame.f_code.co_name == "<lambda>" else frame.f_code.co_name
        if name == "by_step":
            self._schedule = self._schedule or frame
        elif name in ("stop", "count_step", "gather"):
            self.refuse(f"calls context.{name}", TO_AN_OP, frame)
        elif self._schedule is None and name in _STEADY:
            self.context.add(name)
        elif self._schedule is None and name != "log":
            self.refuse(f"reads context.{name}, which changes from batch to batch", BY_STEP, frame)

    def _see_code(self, frame: types.FrameType) -> None:
        code, module = frame.f_code, _module_of(frame)
        if {"random", "seed"} <= set(code.co_names) and not packages.is_given(module):
            self.refusal = self.refusal or Refusal("seeds a generator", _ONCE, self.line_with("seed"))
        elif module.startswith("torchsteps.") and "running" in code.co_names and code is not _GET_CONTEXT:
            name = code.co_qualname.partition(".")[0]
            cure = "Put Capture right after it"
            if name == "Optimize":
                cure = "Give each loss a step of its own, and pipe that into its Optimize"
            self.refuse(f"calls {name}, which has to run in every batch", cure, frame)
        elif module == "torch.autograd" and code.co_name == "backward" and not self._is_ours(frame):
            self.refuse("calls backward()", "Return the loss, or use torch.autograd.grad", frame)
        elif module.startswith("torch.optim.") and code.co_name in ("step", "zero_grad"):
            self.refuse("steps an optimizer", "Pipe the step into Optimize", frame)
        elif module == "torch._dynamo.eval_frame" and code.co_name == "compile_wrapper":
            self.refuse("runs compiled code", "Use Capture(compile=True) in place of that", frame)

    @staticmethod
    def _is_ours(frame: types.FrameType | None) -> bool:
        """Whether a call of torch comes from us."""
        while frame is not None and (
            _module_of(frame).split(".")[0] == "torch" or frame.f_code.co_filename in _OBSERVERS
        ):
            frame = frame.f_back
        return frame is not None and _module_of(frame).startswith("torchsteps.")

    def _see_builtin(self, frame: types.FrameType, function: Any) -> None:
        name, owner = function.__name__.lstrip("_"), getattr(function, "__self__", None)
        modules = _modules_of(owner)
        if "random" in modules:
            self.refuse("draws from Python's generator", "Draw with torch, as in torch.rand(())", frame)
        elif isinstance(owner, torch.Generator):
            self._see_generator(frame, name)
        elif name in ("ctc_loss", "pack_padded_sequence", "pad_packed_sequence"):
            self.refuse(f"calls {name}, which goes by the values of the lengths", NO_CURE, frame)
        elif name in _READS_VALUES and (isinstance(owner, torch.Tensor) or owner is None or "torch" in modules[0]):
            self.refuse(f"reads a tensor's values with {name}", TO_AN_OP, frame)
        elif name in ("globals", "eval", "exec") and not packages.is_given(_module_of(frame)):
            self.refuse(f"calls {name}, so that it may read anything", "Name the variables in the code", frame)
        elif name in ("print", "open", "input") or (not _OUTSIDE.isdisjoint(modules) and self._is_asked_for(frame)):
            self.refuse(f"calls {_called_by_user(frame) or name}, which a replay would leave out", TO_AN_OP, frame)

    def _see_generator(self, frame: types.FrameType, method: str) -> None:
        if method in ("manual_seed", "seed"):
            self.refuse("seeds a generator", _ONCE, frame)
        elif method == "set_state":
            cause = "puts a random generator back, as fork_rng and activation checkpointing do"
            self.rewinds = Refusal(cause, "Keep dropout and other draws outside that part", users_line(frame))

    @staticmethod
    def _is_asked_for(frame: types.FrameType | None) -> bool:
        """Locks and the like are no matter if torch or Python use them for their own ends, as in an import."""
        while frame is not None and packages.is_given(module := _module_of(frame)):
            if module.startswith(("torch.", "importlib", "_frozen_importlib", "warnings")) and ".utils." not in module:
                return False
            frame = frame.f_back
        return True

    def line_with(self, *names: str, writes: bool = False) -> str | None:
        """A line that has run and has one of the names, the earlier if it can. ``writes`` prefers an assignment."""
        codes = [code for code, own in self.codes.items() if not packages.is_given(own.get("__name__"))]
        uses = [(code, x) for code in codes for x in dis.get_instructions(code) if x.opname.startswith(_NAMING)]
        if writes:
            uses.sort(key=lambda use: not use[1].opname.startswith("STORE"))
        for name in names:
            for code, instruction in uses:
                if instruction.argval == name:
                    return f"{code.co_filename}:{instruction.positions and instruction.positions.lineno}"
        return None
