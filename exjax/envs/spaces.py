"""Codecs between the values of Gymnasium spaces and flat float32 vectors.

The layout is that of `gymnasium.spaces.flatten`. Only `from_space` needs Gymnasium.
"""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from exjax.errors import InputError, make_unknown_name_error

ACHIEVED_GOAL, DESIRED_GOAL = "achieved_goal", "desired_goal"
#: An action bound of this magnitude, or at its dtype's maximum, stands for infinity.
MAX_ACTION_BOUND = 1e9

#: The Dict keys and Tuple indices that lead from a space to one of its subspaces.
type KeyPath = tuple[str | int, ...]


@dataclasses.dataclass(frozen=True)
class Entry:
    """One array in a possibly nested value. The other tuples have one item per element."""

    path: KeyPath
    shape: tuple[int, ...]
    dtype: str
    category_counts: tuple[int, ...] = ()  # Empty unless the elements are one-hot encoded.
    category_starts: tuple[int, ...] = ()
    low: tuple[float, ...] = ()  # Empty for observations.
    high: tuple[float, ...] = ()

    @functools.cached_property
    def size(self) -> int:
        return sum(self.category_counts) or math.prod(self.shape)

    @property
    def name(self) -> str:
        """The dotted path, which is empty for a space that is not nested."""
        return _format_path(self.path)

    def select(self, value: Any, kind: str) -> np.ndarray:
        """Returns this entry of `value`, as [..., *shape]. `kind` names `value` in errors."""
        try:
            array = np.asarray(functools.reduce(operator.getitem, self.path, value))
        except (LookupError, TypeError) as error:
            raise InputError(f"the {kind} has no entry {self.name!r}") from error
        if array.dtype.kind not in "biuf":
            raise InputError(f"{_describe_entry(kind, self.path)} is not an array of numbers")
        if array.shape[array.ndim - len(self.shape) :] != self.shape:
            raise InputError(
                f"{_describe_entry(kind, self.path)} has shape {array.shape}, "
                f"expected {self.shape} after any batch axes"
            )
        return array

    def flatten(self, array: np.ndarray) -> np.ndarray:
        """Maps [..., *shape] to [..., size]."""
        batch_shape = array.shape[: array.ndim - len(self.shape)]
        elements = array.reshape(*batch_shape, math.prod(self.shape))
        if not self.category_counts:
            return elements
        counts = np.array(self.category_counts)
        indices = elements - np.array(self.category_starts)
        if (is_invalid := ~((indices >= 0) & (indices < counts) & (indices % 1 == 0))).any():
            raise InputError(
                f"{_describe_entry('observation', self.path)} has the value "
                f"{elements[is_invalid][0]}, which is outside its discrete space"
            )
        one_hot = np.zeros((*batch_shape, self.size), bool)
        np.put_along_axis(one_hot, indices.astype(int) + counts.cumsum() - counts, True, axis=-1)
        return one_hot

    def unflatten(self, vector: np.ndarray) -> np.ndarray:
        """Maps [..., size] to [..., *shape]."""
        if self.category_counts:
            blocks = np.split(vector, np.cumsum(self.category_counts)[:-1], axis=-1)
            vector = np.stack([block.argmax(-1) for block in blocks], -1) + self.category_starts
        elif np.dtype(self.dtype).kind != "f":
            vector = np.rint(vector)
        return vector.astype(self.dtype).reshape((*vector.shape[:-1], *self.shape))


@dataclasses.dataclass(frozen=True)
class _Codec:
    entries: tuple[Entry, ...]  # In the order of the vector.
    tuple_paths: tuple[KeyPath, ...] = ()  # The containers that are tuples. The rest are dicts.

    @functools.cached_property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)

    def to_json(self) -> dict[str, Any]:
        """Returns dicts, lists, strings and numbers that `from_json` accepts."""
        return _convert_sequences(dataclasses.asdict(self), list)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        fields = _convert_sequences(data, tuple)
        for name in fields.keys() - {"tuple_paths"}:
            fields[name] = tuple(Entry(**entry) for entry in fields[name])
        return cls(**fields)

    def _split_vector(self, vector: ArrayLike, kind: str) -> Iterator[np.ndarray]:
        array, start = np.asarray(vector), 0
        if array.shape[-1:] != (self.size,):
            raise InputError(f"the {kind} has shape {array.shape}, expected (..., {self.size})")
        for entry in self.entries:
            yield array[..., start : start + entry.size]
            start += entry.size

    def _nest_arrays(self, arrays: Mapping[KeyPath, np.ndarray], prefix: KeyPath = ()) -> Any:
        if prefix in arrays:
            return arrays[prefix]
        keys = dict.fromkeys(path[len(prefix)] for path in arrays if _has_prefix(path, prefix))
        children = {key: self._nest_arrays(arrays, (*prefix, key)) for key in keys}
        return tuple(children.values()) if prefix in self.tuple_paths else children


@dataclasses.dataclass(frozen=True)
class ObservationCodec(_Codec):
    """Converts observations to state vectors and back. Any leading batch axes are kept."""

    goal_entries: tuple[Entry, ...] = ()  # Those of `desired_goal`, in a goal environment.

    @classmethod
    def from_space(cls, space: Any, observation_keys: Sequence[str] | None = None) -> Self:
        """`observation_keys` are the dotted paths of the entries that form the state, in order.

        By default these are all entries, except a goal environment's `desired_goal`.
        """
        from gymnasium import spaces

        subspaces = dict(_iterate_subspaces(space))
        has_goal = {(ACHIEVED_GOAL,), (DESIRED_GOAL,)} <= subspaces.keys()
        if observation_keys is not None:
            roots = _resolve_keys(space, list(subspaces), observation_keys)
        else:
            roots = [(key,) for key in space.spaces if key != DESIRED_GOAL] if has_goal else [()]

        def create_entries(root: KeyPath) -> tuple[Entry, ...]:
            leaves = _iterate_leaves(subspaces[root], root)
            return tuple(_create_observation_entry(*leaf) for leaf in leaves)

        entries = tuple(entry for root in roots for entry in create_entries(root))
        if not sum(entry.size for entry in entries):
            raise InputError(f"the observation space {space} has no elements")
        goal_entries: tuple[Entry, ...] = ()
        if has_goal:
            with contextlib.suppress(InputError):  # The state is usable without an image goal.
                goal_entries = create_entries((DESIRED_GOAL,))
        tuple_paths = tuple(
            path
            for root in roots
            for path, subspace in _iterate_subspaces(subspaces[root], root)
            if isinstance(subspace, spaces.Tuple)
        )
        return cls(entries, tuple_paths, goal_entries)

    @property
    def goal_size(self) -> int:
        """The size of `encode_goal`'s vectors, or 0 if this is not a goal environment."""
        return sum(entry.size for entry in self.goal_entries)

    @property
    def achieved_goal_indices(self) -> tuple[int, ...]:
        """The indices of `achieved_goal` in the vector. Empty if it is not part of the state."""
        return self.get_indices(ACHIEVED_GOAL)

    def get_indices(self, key: str) -> tuple[int, ...]:
        """Returns the vector's indices of the entries at or under the dotted path `key`."""
        names = [entry.name for entry in self.entries for _ in range(entry.size)]
        return tuple(index for index, name in enumerate(names) if f"{name}.".startswith(f"{key}."))

    def encode(self, obs: Any, dtype: DTypeLike = np.float32) -> np.ndarray:
        """Returns [..., size]. Entries of `obs` that are not part of the state are ignored."""
        return _encode_entries(self.entries, obs, dtype)

    def compute_bounds(self, space: Any) -> np.ndarray:
        """Returns [(low, high), size] for `space`. One-hot and binary entries lie in [0, 1]."""
        leaves = dict(_iterate_leaves(space))
        parts = [
            np.reshape([leaf.low, leaf.high], (2, -1))
            if hasattr(leaf := leaves[entry.path], "low")
            else np.repeat([[0], [1]], entry.size, axis=1)
            for entry in self.entries
        ]
        return np.concatenate(parts, axis=1, dtype=np.float64)

    def encode_goal(self, obs: Any) -> np.ndarray:
        """Returns the `desired_goal` of `obs`, as [..., goal_size]."""
        if not self.goal_entries:
            raise InputError(f"the observation space has no {ACHIEVED_GOAL} and {DESIRED_GOAL}")
        return _encode_entries(self.goal_entries, obs, np.float32)

    def decode(self, vector: ArrayLike) -> Any:
        """Maps [..., size] to the entries of the state, in their own structure and dtypes."""
        parts = zip(self.entries, self._split_vector(vector, "state vector"), strict=True)
        return self._nest_arrays({entry.path: entry.unflatten(part) for entry, part in parts})


@dataclasses.dataclass(frozen=True)
class ActionCodec(_Codec):
    """Converts actions to vectors in [-1, 1] and back. Any leading batch axes are kept."""

    @classmethod
    def from_space(cls, space: Any) -> Self:
        from gymnasium import spaces

        entries = tuple(_create_action_entry(*leaf) for leaf in _iterate_leaves(space))
        if not sum(entry.size for entry in entries):
            raise InputError(f"the action space {space} has no elements")
        subspaces = _iterate_subspaces(space)
        return cls(entries, tuple(path for path, s in subspaces if isinstance(s, spaces.Tuple)))

    @classmethod
    def from_bounds(cls, low: ArrayLike, high: ArrayLike) -> Self:
        """Returns the codec of a float32 Box. `low` and `high` broadcast to its shape."""
        low, high = np.broadcast_arrays(np.asarray(low, np.float32), np.asarray(high, np.float32))
        if not (np.isfinite(np.stack([low, high])).all() and (low <= high).all()):
            raise InputError(f"action bounds must be finite with low <= high, got {low} and {high}")
        return cls((_create_bounded_entry((), low, high),))

    @property
    def low(self) -> np.ndarray:
        """The lower bounds in the action's own units, as [size]."""
        return np.concatenate([np.array(entry.low, entry.dtype) for entry in self.entries])

    @property
    def high(self) -> np.ndarray:
        """The upper bounds in the action's own units, as [size]."""
        return np.concatenate([np.array(entry.high, entry.dtype) for entry in self.entries])

    def encode(self, action: Any) -> np.ndarray:
        """Returns [..., size], without clipping. An element whose bounds are equal maps to 0."""
        parts = [
            (entry.flatten(entry.select(action, "action")) - center)
            / np.where(radius > 0, radius, np.inf)
            for entry, (_, _, center, radius) in zip(self.entries, self._ranges, strict=True)
        ]
        return _concatenate_parts(parts, np.float32, "action")

    def decode(self, vector: ArrayLike) -> Any:
        """Maps [..., size] to an action in its own structure, dtypes and units, within bounds."""
        radius = self._symmetric_radius
        if radius is not None and type(vector) is np.ndarray and vector.shape[-1:] == radius.shape:
            action = np.minimum(np.maximum(vector * radius, self._ranges[0][0]), radius)
            return action.astype(self.entries[0].dtype, copy=False)
        parts = self._split_vector(vector, "action vector")
        arrays = {
            entry.path: entry.unflatten(np.minimum(np.maximum(center + part * radius, low), high))
            for entry, part, (low, high, center, radius) in zip(
                self.entries, parts, self._ranges, strict=True
            )
        }
        return self._nest_arrays(arrays)

    @functools.cached_property
    def _symmetric_radius(self) -> np.ndarray | None:
        """The bound of a plain vector space around 0, which has a fast path, or else None."""
        entry, (_, _, center, radius) = self.entries[0], self._ranges[0]
        return None if entry.path or len(entry.shape) != 1 or center.any() else radius

    @functools.cached_property
    def _ranges(self) -> list[tuple[np.ndarray, ...]]:
        """Each entry's (low, high, center, radius), in at least float32."""
        bounds = (
            np.array([entry.low, entry.high], np.promote_types(entry.dtype, np.float32))
            for entry in self.entries
        )
        return [(low, high, (high + low) / 2, (high - low) / 2) for low, high in bounds]


def _encode_entries(entries: Sequence[Entry], obs: Any, dtype: DTypeLike) -> np.ndarray:
    parts = [entry.flatten(entry.select(obs, "observation")) for entry in entries]
    return _concatenate_parts(parts, dtype, "observation")


def _concatenate_parts(parts: Sequence[np.ndarray], dtype: DTypeLike, kind: str) -> np.ndarray:
    if len(batch_shapes := {part.shape[:-1] for part in parts}) > 1:
        raise InputError(f"the {kind}'s entries differ in batch shape: {sorted(batch_shapes)}")
    return np.concatenate(parts, axis=-1, dtype=dtype, casting="unsafe")


def _get_children(space: Any) -> Mapping[Any, Any] | None:
    from gymnasium import spaces

    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return space.spaces if isinstance(space, spaces.Dict) else None


def _iterate_subspaces(space: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    yield path, space
    for key, child in (_get_children(space) or {}).items():
        yield from _iterate_subspaces(child, (*path, key))


def _iterate_leaves(space: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    return (item for item in _iterate_subspaces(space, path) if _get_children(item[1]) is None)


def _resolve_keys(space: Any, paths: Sequence[KeyPath], keys: Sequence[str]) -> list[KeyPath]:
    if not (paths_by_name := {_format_path(path): path for path in paths if path}):
        raise InputError(f"observation_keys needs a Dict observation space, got {space}")
    if isinstance(keys, str) or not keys:
        raise InputError(f"observation_keys={keys!r}: expected a list of at least one key")
    roots: list[KeyPath] = []
    for key in keys:
        if (path := paths_by_name.get(key)) is None:
            raise make_unknown_name_error("entry in observation_keys:", key, paths_by_name)
        if any(_has_prefix(path, root) or _has_prefix(root, path) for root in roots):
            raise InputError(f"observation_keys={tuple(keys)} selects part of {key!r} twice")
        roots.append(path)
    return roots


def _create_observation_entry(path: KeyPath, space: Any) -> Entry:
    from gymnasium import spaces

    description = _describe_entry("observation", path)
    hint = "; set observation_keys to the entries that form the state" if path else ""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return Entry(path, space.shape, space.dtype.name, *map(_list_items, (counts, space.start)))
    if not isinstance(space, spaces.Box | spaces.MultiBinary):
        raise InputError(
            f"{description} is a {type(space).__name__} space, which has no vector form{hint}"
        )
    if _is_image(space.shape, space.dtype):
        raise InputError(
            f"{description} is an image of shape {space.shape}, and a state has no images{hint}"
        )
    return Entry(path, tuple(map(int, space.shape)), space.dtype.name)


def _is_image(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Returns whether `shape` has two long axes, and also channels or byte elements."""
    has_channels, has_bytes = len(shape) > 2, dtype == np.uint8
    min_side = 4 if has_channels and has_bytes else 16
    return (has_channels or has_bytes) and sum(side >= min_side for side in shape) >= 2


def _create_action_entry(path: KeyPath, space: Any) -> Entry:
    from gymnasium import spaces

    description = f"{_describe_entry('action', path)} is {' '.join(str(space).split())}"
    if not (isinstance(space, spaces.Box) and space.dtype.kind == "f"):
        raise InputError(
            f"{description}; exjax needs a bounded Box of floats, not discrete or integer actions"
        )
    limit = min(MAX_ACTION_BOUND, float(np.finfo(space.dtype).max))
    if not (np.abs([space.low, space.high]) < limit).all():
        raise InputError(
            f"{description}, which is in effect unbounded; exjax needs action bounds below "
            f"{limit:g} in magnitude"
        )
    return _create_bounded_entry(path, space.low, space.high)


def _create_bounded_entry(path: KeyPath, low: np.ndarray, high: np.ndarray) -> Entry:
    return Entry(path, low.shape, low.dtype.name, low=_list_items(low), high=_list_items(high))


def _list_items(array: ArrayLike) -> tuple[Any, ...]:
    return tuple(np.ravel(array).tolist())


def _has_prefix(path: KeyPath, prefix: KeyPath) -> bool:
    return path[: len(prefix)] == prefix


def _format_path(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _describe_entry(kind: str, path: KeyPath) -> str:
    return f"the {kind} entry {_format_path(path)!r}" if path else f"the {kind}"


def _convert_sequences(data: Any, sequence_type: type) -> Any:
    """Returns `data` with every list and tuple in it converted to `sequence_type`."""
    if isinstance(data, Mapping):
        return {key: _convert_sequences(value, sequence_type) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return sequence_type(_convert_sequences(item, sequence_type) for item in data)
    return data
