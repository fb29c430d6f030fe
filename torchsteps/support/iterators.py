"""Looking into Python's own iterators, which show what they hold only to the garbage collector."""

import functools
import gc
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any


def call_that_made(generator: Any) -> Callable[[], Any] | None:
    """For one that has not begun, and so still holds its arguments as they were given. None for anything else."""
    if type(generator) is not types.GeneratorType or inspect.getgeneratorstate(generator) != inspect.GEN_CREATED:
        return None
    code = generator.gi_code
    functions = [x for x in gc.get_referents(generator) if type(x) is types.FunctionType and x.__code__ is code]
    if not functions or code.co_name == "<genexpr>":  # That has begun what it goes through.
        return None
    signature, values = inspect.signature(functions[0], follow_wrapped=False), inspect.getgeneratorlocals(generator)
    call = signature.bind_partial()
    call.arguments.update({name: values[name] for name in signature.parameters})
    return functools.partial(functions[0], *call.args, **call.kwargs)


def parts_of_generator(generator: Any) -> list[Any]:
    """Without the dict of its arguments that :func:`call_that_made` leaves in it before Python 3.13."""
    code = generator.gi_code
    count = code.co_argcount + code.co_kwonlyargcount
    count += bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    names = {*code.co_varnames[:count], *code.co_freevars}
    return [part for part in gc.get_referents(generator) if type(part) is not dict or part.keys() != names]


def things_inside(iterators: Iterable[Any]) -> list[Any]:
    """They, the iterators that they read, and the variables of all those."""
    things = list(iterators)
    seen = set(map(id, things))
    for thing in things:
        if issubclass(type(thing), (Iterator, types.FrameType, types.CellType)) or type(thing) is tuple:
            parts = {id(part): part for part in gc.get_referents(thing) if id(part) not in seen}
            seen.update(parts)
            things += parts.values()
    return things
