"""The ``DataFrame`` and ``Series`` of pandas, taken apart into arrays and plain values."""

import sys
from collections.abc import Sequence
from typing import Any


def is_table(value: Any) -> bool:
    """Whoever has one has imported pandas."""
    pandas = sys.modules.get("pandas")
    return isinstance(value, (getattr(pandas, "DataFrame", ()), getattr(pandas, "Series", ())))


def columns_of(table: Any) -> list[Any]:
    return [table] if table.ndim == 1 else [column for _, column in table.items()]


def rows_of(table: Any, numbers: range) -> list[tuple[Any, ...]]:
    return list(zip(*(column.iloc[numbers].tolist() for column in columns_of(table)), strict=True))


def has_numpy_dtype(column: Any) -> bool:
    return type(column.dtype).__module__.startswith("numpy")


def addresses(table: Any) -> list[int]:
    """Where each column's values are, or 0. An array or a tensor may share that memory."""
    return [has_numpy_dtype(x) and x.to_numpy().__array_interface__["data"][0] for x in columns_of(table)]


def still_in_place(table: Any, first_addresses: list[int]) -> list[bool]:
    """For each column, whether it has only been written into, and not replaced."""
    return [bool(now) and [now] == first_addresses[n : n + 1] for n, now in enumerate(addresses(table))]


def fill(table: Any, contents: Any, in_place: Sequence[bool] = ()) -> None:
    """Give a table the rows, columns and values of another."""
    axes = zip(table.axes, contents.axes, strict=True)
    if any(in_place) and all(own.equals(new) for own, new in axes):
        for number, (column, stays) in enumerate(zip(columns_of(contents), in_place, strict=True)):
            if stays:
                table.iloc[(slice(None), number) if table.ndim > 1 else slice(None)] = column.to_numpy()
            else:
                table.isetitem(number, column.copy())
    else:
        kind = sys.modules["pandas"].Series if table.ndim == 1 else sys.modules["pandas"].DataFrame
        kind.__init__(table, contents.copy())
    table.attrs = contents.attrs


def take_apart(table: Any) -> tuple[Any, ...]:
    """All of a table, but for a subclass's additions."""
    labels = table.name if table.ndim == 1 else _from_index(table.columns)
    columns = [_from_column(column) for column in columns_of(table)]
    return table.ndim, labels, _from_index(table.index), columns, dict(table.attrs)


def put_together(ndim: int, labels: Any, rows: Any, columns: list[Any], attrs: dict[Any, Any]) -> Any:
    import pandas

    index, series = _to_index(*rows), [_to_column(*column) for column in columns]
    if ndim == 1:
        table = series[0].set_axis(index).rename(labels)
    else:
        table = pandas.DataFrame(dict(enumerate(series)), index=pandas.RangeIndex(len(index)))
        table = table.set_axis(index).set_axis(_to_index(*labels), axis=1)
    table.attrs = attrs
    return table


def _from_index(index: Any) -> tuple[Any, ...]:
    if type(index).__name__ == "RangeIndex":
        return [index.name], range(index.start, index.stop, index.step)
    return list(index.names), [_from_column(index.get_level_values(level)) for level in range(index.nlevels)]


def _to_index(names: list[Any], levels: Any) -> Any:
    pandas = sys.modules["pandas"]
    if isinstance(levels, range):
        return pandas.RangeIndex(levels, name=names[0])
    arrays = [_to_column(*level) for level in levels]
    if len(arrays) > 1:
        return pandas.MultiIndex.from_arrays(arrays, names=names)
    return pandas.Index(arrays[0], dtype=arrays[0].dtype).rename(names[0])


def _from_column(column: Any) -> tuple[Any, ...]:
    if has_numpy_dtype(column):
        return None, column.to_numpy().copy()
    if column.dtype.name == "category":
        return "category", column.array.codes.copy(), _from_index(column.dtype.categories), column.dtype.ordered
    if column.dtype.name.startswith("interval"):
        return "interval", _from_column(column.array.left), _from_column(column.array.right), column.array.closed
    if getattr(column.dtype, "tz", None) is not None:
        return "zoned", column.array.tz_convert(None).to_numpy(), str(column.dtype.tz)
    return str(column.dtype), column.to_numpy(object, na_value=None).tolist()


def _to_column(dtype: str | None, values: Any, *more: Any) -> Any:
    pandas = sys.modules["pandas"]
    if dtype == "category":
        return pandas.Series(pandas.Categorical.from_codes(values, _to_index(*more[0]), more[1]))
    if dtype == "interval":
        return pandas.Series(
            pandas.arrays.IntervalArray.from_arrays(_to_column(*values), _to_column(*more[0]), more[1])
        )
    if dtype == "zoned":
        return pandas.Series(values).dt.tz_localize("UTC").dt.tz_convert(more[0])
    return pandas.Series(values, dtype=dtype or values.dtype)


def is_class(cls: type, *names: str) -> bool:
    pandas = sys.modules.get("pandas")
    return issubclass(cls, tuple(getattr(pandas, name, ()) for name in names))  # type: ignore[arg-type]


def arrays_of(table: Any, sample: int | None) -> list[tuple[Any, str, Any]]:
    """The name and dtype of each column and level of the index, with a NumPy array that stands for its values."""
    found = []
    levels = [table.index.get_level_values(level) for level in range(table.index.nlevels)]
    for column in (*levels, *columns_of(table)):
        if has_numpy_dtype(column):
            values = column.to_numpy()
        else:
            step = 1 if sample is None else len(column) // sample + 1
            values = sys.modules["pandas"].util.hash_array(column.array[::step])
        found.append((column.name, str(column.dtype), values))
    return found


def size_of(table: Any) -> int:
    """About as many bytes as could be read in the time that the table takes. Text is slow."""
    return sum(x.nbytes if has_numpy_dtype(x) and x.dtype != object else 1000 * len(x) for x in columns_of(table))
