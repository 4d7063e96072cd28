"""The errors that exjax reports in one line, without a traceback."""

import difflib
from collections.abc import Iterable


class ExjaxError(Exception):
    """The base class of errors whose message needs no traceback."""


class InputError(ExjaxError, ValueError):
    """An invalid setting, name, file or directory."""


class RunError(ExjaxError, RuntimeError):
    """A run that started and could not finish."""


class TrainingInterrupted(KeyboardInterrupt):
    """A signal stopped training, and every running seed was checkpointed."""

    def __init__(self, signal: int) -> None:
        super().__init__("stopped and saved; the same command continues from here")
        self.signal = signal


def format_error(error: Exception) -> str:
    """Returns the message's first line, prefixed by the type unless it is an `ExjaxError`."""
    prefix = "" if isinstance(error, ExjaxError) else f"{type(error).__name__}: "
    return prefix + str(error).partition("\n")[0]


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> InputError:
    """Returns an error for `name` that suggests the closest of `valid_names`, or lists them all."""
    valid_names = sorted(valid_names)
    matches = difflib.get_close_matches(name, valid_names, n=1)
    hint = f"did you mean {matches[0]!r}?" if matches else f"choose from {', '.join(valid_names)}"
    return InputError(f"unknown {kind} {name!r}; {hint}")
