"""Typed settings that JAX can trace.

Agents, learners and rewards are frozen dataclasses of their own settings. Their float fields are
pytree leaves, so one compiled program serves every learning rate and `vmap` can sweep them.
Sizes, flags and names are static.

The constructor checks types, bounds and `check_consistency`. A field's comment is its description.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Annotated, Any, dataclass_transform, get_args, get_origin, get_type_hints

import jax
import numpy as np
from annotated_types import Ge, Gt, Le, Lt

from exjax.errors import InputError
from exjax.utils.validation import validate_value

Count = Annotated[int, Ge(1), Lt(2**31)]
NonNegativeInt = Annotated[int, Ge(0), Lt(2**31)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
UnitInterval = Annotated[float, Ge(0), Le(1)]
Discount = Annotated[float, Ge(0), Lt(1)]
Rate = Annotated[float, Gt(0), Le(1)]

#: Marks a float that determines the structure of the program, and so cannot be traced.
STATIC = "static"


@dataclasses.dataclass(frozen=True, eq=False)
class RegistryField:
    """Marks a field whose class a config selects by name, as in `reward.name`."""

    known: Mapping[str, str]
    key: str | None = None  # The field's key in a config, where that is not its name.


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings:
    """Subclasses become frozen, keyword-only dataclasses and pytrees."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        _register_pytree(cls)

    def __post_init__(self) -> None:
        cls: type = type(self)
        for name, hint in get_field_types(cls).items():
            object.__setattr__(self, name, _validate_field(hint, getattr(self, name), name))
        # `check_consistency` compares values in Python, so it excludes tracers and batched values.
        if all(isinstance(leaf, float) for leaf in jax.tree.leaves(self)):
            self.check_consistency()

    def check_consistency(self) -> None:
        """Raises `InputError` if individually valid settings conflict."""


@functools.cache
def get_field_types(cls: Any) -> Mapping[str, Any]:
    """Returns each field's annotation, including its bounds."""
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def unwrap_annotation(hint: Any) -> tuple[Any, list[Any]]:
    """Returns the base type of `hint` and its `Annotated` metadata."""
    base, *metadata = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    return base, metadata


def is_settings(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Settings)


def _validate_field(hint: Any, value: Any, name: str) -> Any:
    base, _ = unwrap_annotation(hint)
    if is_settings(base):
        if not isinstance(value, base):
            raise InputError(f"{name}={value!r}: it should be an instance of {base.__name__}")
        return value
    if _is_traced(hint) and isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct):
        return value
    if _is_traced(hint) and isinstance(value, jax.Array | np.ndarray):
        for element in np.asarray(value).ravel().tolist():  # A batch of values, for `vmap`.
            validate_value(hint, element, name)
        return value
    return validate_value(hint, value, name)


def _register_pytree(cls: Any) -> None:
    """Unflattening skips the constructor, since JAX passes arbitrary objects as leaves."""
    hints = get_field_types(cls)
    traced_names = [name for name, hint in hints.items() if _is_traced(hint)]
    static_names = [name for name in hints if name not in traced_names]
    keys = [jax.tree_util.GetAttrKey(name) for name in traced_names]

    def flatten_settings(settings: Any) -> tuple[list[Any], tuple[Any, ...]]:
        fields = vars(settings)
        static_values = tuple([fields[name] for name in static_names])
        return [fields[name] for name in traced_names], static_values

    def flatten_with_keys(settings: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children, static_values = flatten_settings(settings)
        return list(zip(keys, children, strict=True)), static_values

    def unflatten_settings(static_values: tuple[Any, ...], children: Any) -> Any:
        settings = object.__new__(cls)
        vars(settings).update(
            zip(static_names + traced_names, (*static_values, *children), strict=True)
        )
        return settings

    jax.tree_util.register_pytree_with_keys(
        cls, flatten_with_keys, unflatten_settings, flatten_settings
    )


def _is_traced(hint: Any) -> bool:
    base, metadata = unwrap_annotation(hint)
    return is_settings(base) or (base is float and STATIC not in metadata)
