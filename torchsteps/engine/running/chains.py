"""The calls that take a value along a row of wires."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ...results.values import NOTHING, Args, Named, Record, with_values
from ..context.context import running
from ..wire import Call, Wire


def op_row(wires: Sequence[Wire]) -> Wire:
    """One wire for ops that follow each other."""
    row = Wire(wires[0].piece, _chain(wires), takes_raw_input=True, accumulates=any(w.accumulates for w in wires))
    row.finish = _finish_chain(wires) if any(wire.finish for wire in wires) else None
    row.nested = _nested_chain(wires) if any(wire.nested for wire in wires) else None
    return row


def record_row(wires: Sequence[Wire]) -> Wire:
    """The same after ``Epoch``, where each op gets the record, and may add to it."""
    calls = [wire.nested for wire in wires if wire.nested]
    nested = (lambda: _merge([call() for call in calls])) if calls else None
    return Wire(wires[0].piece, _record_chain(wires), nested=nested, takes_raw_input=True)


def _chain(wires: Sequence[Wire]) -> Call:
    def call(value: Any) -> Any:
        is_plain = value is not NOTHING and type(value) is not Args
        for wire in wires:
            if is_plain or wire.takes_raw_input:
                result = wire.call(value)
            elif value is NOTHING:
                continue
            else:
                result = wire.call(*value.args, **value.kwargs)
            if result is not None:
                value, is_plain = result, result is not NOTHING and type(result) is not Args
            elif wire.none_is_nothing:
                value, is_plain = NOTHING, False
        return value

    return call


def _record_chain(wires: Sequence[Wire]) -> Call:
    def call(record: Record) -> Record:
        records = running.run.records
        for wire in wires:
            result = wire.call(record)
            if result is not record and isinstance(result, Mapping):
                record = with_values(record, result)
            if records.logged:
                record, records.logged = with_values(record, records.logged), {}
        return record

    return call


def _merge(values: Sequence[Any]) -> Any:
    """Several results that left one row of ops at once."""
    emitted = [value for value in values if value is not NOTHING and value is not None]
    if len(emitted) <= 1:
        return emitted[0] if emitted else NOTHING
    merged = Named()
    for value in emitted:
        merged.include("", value)
    return merged


def _finish_chain(wires: Sequence[Wire]) -> Call:
    rests = [(wire.finish, _chain(wires[index + 1 :])) for index, wire in enumerate(wires) if wire.finish]

    def finish() -> Any:
        return _merge([rest(value) for end, rest in rests if (value := end()) is not NOTHING and value is not None])

    return finish


def _nested_chain(wires: Sequence[Wire]) -> Call:
    def one(nested: Call, rest: Call) -> Any:
        value = nested()
        return value if value is NOTHING else rest(value)

    calls = [functools.partial(one, wire.nested, _chain(wires[i + 1 :])) for i, wire in enumerate(wires) if wire.nested]
    if len(calls) == 1:
        return calls[0]
    return lambda: _merge(
        [running.run.finished_stages.run_or_recall(str(index), call) for index, call in enumerate(calls)]
    )
