"""Reads and validates the arrays of an HDF5 file in chunks."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from exjax.errors import InputError

CHUNK_VALUE_COUNT = 2**20  # The number of values converted at once.


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r") as file:
            yield file
    except OSError as error:
        raise InputError(f"not a valid HDF5 file: {error}") from error


def get_column(group: Any, name: str, row_count: int | None = None) -> Any:
    """Returns the unread array `group[name]`, after checking its type, rank and `row_count`."""
    if name not in group:
        raise InputError(f"missing key {name!r}; found {', '.join(group) or 'no keys'}")
    column = group[name]
    if not getattr(column, "shape", None) or column.dtype.kind not in "buif" or column.ndim > 2:
        raise InputError(f"{name!r} is not an array with a number or a vector for each step")
    if row_count is not None and len(column) != row_count:
        raise InputError(f"{name!r} has {len(column):,} rows, expected {row_count:,}")
    return column


def get_width(source: Any) -> int:
    return source.shape[1] if source.ndim > 1 else 1


def iterate_chunks(row_count: int, row_size: int = 1) -> Iterator[slice]:
    chunk_size = max(CHUNK_VALUE_COUNT // max(row_size, 1), 1)
    return (
        slice(start, min(start + chunk_size, row_count))
        for start in range(0, row_count, chunk_size)
    )


def read_floats(source: Any, name: str, rows: slice = slice(0, None)) -> np.ndarray:
    """Returns `source[rows]` as finite float32 values of shape [row, entry]."""
    with np.errstate(over="ignore"):
        values = np.asarray(source[rows], np.float32).reshape(-1, get_width(source))
    if not (finite := np.isfinite(values)).all():
        row = rows.start + np.flatnonzero(~finite.all(1))[0]
        raise InputError(f"{name!r} has NaN or infinity in row {row:,}")
    return values


def read_numbers(source: Any, name: str, rows: slice = slice(0, None)) -> np.ndarray:
    """Returns `source[rows]` with shape [row], from a column of shape (N,) or (N, 1)."""
    if get_width(source) != 1:
        raise InputError(f"{name!r} has shape {source.shape}, expected one scalar per step")
    return read_floats(source, name, rows)[:, 0]
