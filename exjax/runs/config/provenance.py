"""Config containers that record each value's origin, so that user values take precedence."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, Self

import yaml
from ml_collections import ConfigDict


class Provenance(NamedTuple):
    priority: int  # Of two values for one setting, the one with the higher priority is used.
    kind: Literal["preset", "literal", "assignment", "override"]
    text: str | None = None  # The command-line text that the value was parsed from.


#: A value of a built-in config or of a stored run.
PRESET = Provenance(0, "preset")
#: A value in a dictionary that the user wrote.
LITERAL = Provenance(1, "literal")
#: A value assigned to a loaded config. `rank_assignments` gives it a finite priority.
ASSIGNED = Provenance(sys.maxsize, "assignment")


class TrackedDict(dict[str, Any]):
    """One level of a config. In a `copy_tracked` result, every key has a `provenance`."""

    def __init__(
        self, values: Any = (), provenance: Mapping[str, Provenance] | None = None
    ) -> None:
        super().__init__(values)
        self.provenance = dict(provenance or {})

    def set_value(self, key: str, value: Any, provenance: Provenance) -> None:
        super().__setitem__(key, value)
        self.provenance[key] = provenance

    def __setitem__(self, key: str, value: Any) -> None:
        self.set_value(key, value, ASSIGNED)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def ensure_group(self, key: str) -> Any:
        """Returns the value of `key`, after inserting an empty group if it is missing."""
        if key not in self:
            self.set_value(key, TrackedDict(), LITERAL)
        return self[key]

    def copy(self) -> TrackedDict:
        return TrackedDict(self, self.provenance)

    def __ior__(self, other: Any) -> Self:  # type: ignore[override]
        self.update(other)
        return self

    def __or__(self, other: Any) -> TrackedDict:  # type: ignore[override]
        return self.copy().__ior__(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return TrackedDict, (dict(self), self.provenance)


# A ConfigDict prints itself as the YAML of `to_dict()`.
for _dumper in (yaml.Dumper, yaml.SafeDumper):
    _dumper.add_representer(TrackedDict, yaml.SafeDumper.represent_dict)


class TrackedConfig(ConfigDict):
    """A ConfigDict that records which of its values were assigned after it was loaded."""

    def __init__(self, values: Any = None) -> None:
        # Types are checked when the config is used, with better messages than ConfigDict's.
        super().__init__(type_safe=False)
        tracked = copy_tracked(values or {})
        object.__setattr__(self, "_provenance", tracked.provenance)
        for key, value in tracked.items():
            super().__setitem__(key, TrackedConfig(value) if is_group(value) else value)

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, dict):
            value = TrackedConfig(copy_tracked(value, ASSIGNED))
        super().__setitem__(key, value)
        self._provenance[key] = ASSIGNED

    def to_dict(self, visit_map: Any = None, preserve_field_references: bool = False) -> Any:
        return copy_tracked(self)

    def copy_and_resolve_references(self, visit_map: Any = None) -> TrackedConfig:
        return TrackedConfig(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return TrackedConfig, (copy_tracked(self),)


def is_group(value: Any) -> bool:
    return isinstance(value, ConfigDict | Mapping)


def get_provenance(group: Any, key: str, default: Provenance = LITERAL) -> Provenance:
    if isinstance(group, TrackedConfig):
        return group._provenance.get(key, default)
    return group.provenance.get(key, default) if isinstance(group, TrackedDict) else default


def copy_tracked(group: Any, default: Provenance = LITERAL) -> TrackedDict:
    """Returns a deep copy of `group`. Values with no recorded provenance get `default`."""
    result = TrackedDict()
    for key, value in group.items():
        provenance = get_provenance(group, key, default)
        if not is_group(value):
            result.set_value(key, value, provenance)
        elif provenance == ASSIGNED:  # The record moves from the group to the values in it.
            result.set_value(key, copy_assigned(value, ASSIGNED), LITERAL)
        else:
            result.set_value(key, copy_tracked(value, default), provenance)
    return result


def copy_assigned(value: Any, provenance: Provenance) -> Any:
    """Copies `value` with `provenance`. A group copied from a preset takes only its priority."""
    if not is_group(value):
        return value
    group = copy_tracked(value, provenance)
    leaves = [(parent.provenance, path[-1]) for path, parent in iterate_leaves(group)]
    if all(records[key] == PRESET for records, key in leaves):
        for records, key in leaves:
            records[key] = PRESET._replace(priority=provenance.priority)
    return group


def iterate_leaves(
    group: TrackedDict, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], TrackedDict]]:
    """Yields the path of each value that is not a group, and its parent group."""
    for key, value in group.items():
        if isinstance(value, TrackedDict):
            yield from iterate_leaves(value, (*path, key))
        else:
            yield (*path, key), group


def mark_preset(group: TrackedDict) -> None:
    for path, parent in iterate_leaves(group):
        parent.provenance[path[-1]] = PRESET


def rank_assignments(group: TrackedDict) -> int:
    """Ranks the assigned values above all others, and returns the next higher priority."""
    leaves = [(parent.provenance, path[-1]) for path, parent in iterate_leaves(group)]
    ranked = {records[key].priority for records, key in leaves} - {ASSIGNED.priority}
    priority = max([LITERAL.priority, *ranked]) + 1
    for records, key in leaves:
        if records[key].priority == ASSIGNED.priority:
            records[key] = records[key]._replace(priority=priority)
    return priority + 1
