"""One seed's checkpoints: Orbax directories of named host arrays, loadable on any device."""

import contextlib
import json
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from exjax.errors import InputError, RunError, format_error
from exjax.runs.storage import array_store, migrations
from exjax.runs.storage.migrations import FORMAT_VERSION
from exjax.types import PyTree

CHECKSUMS_FILE = "checksums.json"
#: A directory is a checkpoint only if it has one of these files.
MARKER_FILES = (CHECKSUMS_FILE, "_CHECKPOINT_METADATA")
TEMPORARY_SUFFIX = ".exjax-tmp"
TEMPORARY_NAME = re.compile(r"\d+\.(exjax|orbax-checkpoint)-tmp.*")
#: `Buffer.trim_unwritten_rows` drops the unwritten rows of these arrays, on axis 1.
TRIMMED_PREFIXES = ("buffer.steps.", "buffer.episodes.")


class CheckpointStore:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._preloaded: dict[int, dict[str, np.ndarray]] = {}

    def list_steps(self) -> list[int]:
        """Returns the saved steps. A directory is named for its step only once verified."""
        return sorted(int(entry.name) for entry in self.path.glob("*") if _is_checkpoint(entry))

    def get_latest_step(self) -> int:
        return max(self.list_steps(), default=0)

    def save(self, step: int, tree: PyTree) -> None:
        """Writes a temporary directory, reads it back against its checksums, and renames it."""
        arrays = {name: _to_host(leaf) for name, leaf in _get_named_leaves(tree).items()}
        checksums = {name: _compute_checksum(array) for name, array in arrays.items()}
        final_directory, temporary_directory = (
            self.path / str(step),
            self.path / f"{step}{TEMPORARY_SUFFIX}",
        )
        try:
            self._remove_temporary_directories()
            array_store.write_arrays(temporary_directory, arrays)
            record = {"format_version": FORMAT_VERSION, "arrays": checksums}
            (temporary_directory / CHECKSUMS_FILE).write_text(json.dumps(record), encoding="utf-8")
            _read_verified_arrays(temporary_directory)
            if step in self.list_steps():
                self._mark_step_deleted(step)
            temporary_directory.rename(final_directory)
        except Exception as error:  # Orbax and TensorStore raise plain `Exception` too.
            raise RunError(
                f"could not save {final_directory}: {format_error(error):.300}"
            ) from error
        finally:
            self._remove_temporary_directories()

    def remove_earlier_steps(self, step: int) -> None:
        """Removes the checkpoints before `step`."""
        for earlier_step in self.list_steps():
            if earlier_step < step:
                self._mark_step_deleted(earlier_step)
        self._remove_temporary_directories()

    def has_array(self, step: int, name: str) -> bool:
        if step in self._preloaded:
            return name in self._preloaded[step]
        with self._convert_read_errors(step):
            return name in _read_checksums(self.path / str(step))

    def load(self, step: int, shapes: PyTree, prefix: str = "", strict: bool = False) -> PyTree:
        """Returns the tree that `shapes` describes, from the arrays under `prefix`.

        With `strict`, a stored array under `prefix` that `shapes` lacks is an error too.
        """
        expected = _get_named_leaves(shapes, prefix)

        with self._convert_read_errors(step):
            directory = self.path / str(step)
            preloaded = self._preloaded.get(step)
            stored_names = migrations.match_array_names(
                preloaded or _read_checksums(directory), expected
            )
            if strict:
                for name in sorted(stored_names.keys() - expected.keys()):
                    if name.startswith(f"{prefix}."):
                        raise InputError(
                            f"it has an array {name}, which the current code does not expect"
                        )
            names = stored_names.keys() & {*expected, migrations.UPDATE_COUNT_ARRAY}
            stored = preloaded or _read_verified_arrays(directory, [stored_names[n] for n in names])
            arrays = {name: stored[stored_names[name]] for name in names}
            arrays |= migrations.create_added_arrays(expected.keys() - arrays, arrays)
            for name in sorted(expected.keys() - arrays.keys()):
                raise InputError(f"it has no array {name}, which the current code expects")
            return jax.tree.map_with_path(
                lambda path, shape: _from_host(_format_array_name(path, prefix), arrays, shape),
                shapes,
            )

    def cache_arrays(self, step: int) -> None:
        """Keeps `step` in host memory, so that `load` works after training has replaced it."""
        with self._convert_read_errors(step):
            self._preloaded = {step: _read_verified_arrays(self.path / str(step))}

    def read_latest[T](self, read_step: Callable[[int], T]) -> T:
        """Calls `read_step` on the latest step, and again if training replaces that meanwhile."""
        while True:
            step = self.get_latest_step()
            try:
                return read_step(step)
            except InputError:
                if self.get_latest_step() == step:
                    raise

    def _mark_step_deleted(self, step: int) -> None:
        """The rename is atomic, so a partly deleted directory never has a checkpoint's name."""
        (self.path / str(step)).rename(self.path / f"{step}{TEMPORARY_SUFFIX}-old")

    def _remove_temporary_directories(self) -> None:
        for entry in self.path.glob("*/"):
            if TEMPORARY_NAME.fullmatch(entry.name):
                shutil.rmtree(entry, ignore_errors=True)

    @contextlib.contextmanager
    def _convert_read_errors(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise plain `Exception` too.
            directory = self.path / str(step)
            if not directory.exists():
                raise InputError(
                    f"{directory} was replaced or deleted; load the run again"
                ) from error
            raise InputError(f"cannot read {directory}: {format_error(error):.300}") from error


def compute_tree_checksum(tree: PyTree) -> int:
    """Returns a checksum of the leaves that depends on neither their names nor their order."""
    checksums = sorted(_compute_checksum(_to_host(leaf)) for leaf in jax.tree.leaves(tree))
    return zlib.crc32(json.dumps(checksums).encode())


def _compute_checksum(array: np.ndarray) -> int:
    header = f"{array.dtype}{array.shape}".encode()
    return zlib.crc32(array.ravel().view(np.uint8).data, zlib.crc32(header))


def _is_checkpoint(entry: Path) -> bool:
    """A step that was replaced after the listing still counts, so that `read_latest` retries."""
    return bool(re.fullmatch(r"[1-9][0-9]*", entry.name)) and (
        any((entry / name).exists() for name in MARKER_FILES) or not entry.exists()
    )


def _read_checksums(directory: Path) -> dict[str, int | None]:
    """Returns the checksum of each array by its stored name. In format 1 they are None."""
    if (directory / CHECKSUMS_FILE).exists():
        return json.loads((directory / CHECKSUMS_FILE).read_bytes())["arrays"]
    return dict.fromkeys(array_store.list_arrays(directory))


def _read_verified_arrays(directory: Path, names: list[str] | None = None) -> dict[str, np.ndarray]:
    """Returns the arrays with the stored `names`, or all arrays if it is None."""
    checksums = _read_checksums(directory)
    arrays = array_store.read_arrays(directory, sorted(checksums if names is None else names))
    for name, array in arrays.items():
        if checksums[name] not in (None, _compute_checksum(array)):
            raise InputError(f"array {name} is corrupt: its checksum does not match")
    return arrays


def _format_array_name(path: Any, prefix: str) -> str:
    return ".".join(filter(None, [prefix, jax.tree_util.keystr(path, simple=True, separator=".")]))


def _get_named_leaves(tree: PyTree, prefix: str = "") -> dict[str, Any]:
    """Returns the leaves by array name, without empty arrays, which Orbax rejects."""
    return {
        _format_array_name(path, prefix): x for path, x in jax.tree.leaves_with_path(tree) if x.size
    }


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _to_host(leaf: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def _from_host(name: str, arrays: dict[str, np.ndarray], shape: Any) -> Any:
    if not shape.size:
        return jax.device_put(np.zeros(shape.shape, shape.dtype))
    array: Any = arrays[name]
    if _is_key(shape):
        array = jax.random.wrap_key_data(array, dtype=shape.dtype)
    expected_shape = list(shape.shape)
    if name.startswith(TRIMMED_PREFIXES):
        expected_shape[1] = min(expected_shape[1], array.shape[1])
    if list(array.shape) != expected_shape:
        raise InputError(
            f"array {name} has shape {array.shape}, and the current code expects {shape.shape}"
        )
    if _is_key(shape):
        return array
    padded = np.zeros(shape.shape, shape.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return jax.device_put(padded)
