"""Checks one value against the type and bounds of its annotation."""

import functools
import math
from pathlib import PurePath
from typing import Any

import numpy as np
import pydantic

from exjax.errors import InputError


def validate_value(hint: Any, value: Any, name: str, text: str | None = None) -> Any:
    """Returns `value` as the type `hint`. A string setting accepts its unparsed `text`."""
    reasons = []
    for candidate in (normalize_value(value), value, *([] if text is None else [text])):
        try:
            return _get_adapter(hint).validate_python((candidate,), strict=True)[0]
        except pydantic.ValidationError as error:
            reasons.append(error.errors()[0]["msg"].replace("Input should", "it should"))
    raise InputError(f"{name}={value!r}: {reasons[0]}")


def normalize_value(value: Any) -> Any:
    """Converts equivalent forms: 1e5 to an int, a list or range to a tuple, a path to a string."""
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if type(value) in (list, tuple, range):
        return tuple(map(normalize_value, value))
    is_integer = isinstance(value, float) and math.isfinite(value) and value % 1 == 0
    return int(value) if is_integer else value


@functools.cache
def _get_adapter(hint: Any) -> pydantic.TypeAdapter[Any]:
    # The tuple lets `hint` be a dataclass, for which pydantic would refuse a config.
    config = pydantic.ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)
    return pydantic.TypeAdapter(tuple[hint], config=config)
