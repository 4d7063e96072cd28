"""Resolves names to objects in exjax, in an optional package or in a user's file."""

import hashlib
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from exjax.errors import InputError, make_unknown_name_error


def resolve_name(kind: str, name: str, registry: Mapping[str, str]) -> Any:
    """Returns the object for `name`: a key of `registry`, `module:Name` or `path/file.py:Name`."""
    location, _, attribute = registry.get(name, name).rpartition(":")
    if not location:
        raise make_unknown_name_error(kind, name, registry)
    try:
        module = (
            import_file(location) if location.endswith(".py") else importlib.import_module(location)
        )
    except ImportError as error:
        raise InputError(f"cannot load the {kind} {name!r}: {error}") from error
    if not hasattr(module, attribute):
        raise make_unknown_name_error(
            f"name in {location}:", attribute, (n for n in vars(module) if n[0] != "_")
        )
    return getattr(module, attribute)


def require_package(package: str, extra: str) -> Path:
    """Returns the directory of the optional `package`, without importing it."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        command = f"pip install '.[{extra}]'"
        command += " && pip install --no-deps dm_control" if extra == "dmc" else ""
        raise InputError(f"{package} is not installed; in exjax's directory, run: {command}")
    return Path(spec.origin).parent


def make_absolute(name: str) -> str:
    """Returns `name` with any `file.py` in it as an absolute path."""
    if name.startswith("pixels:"):
        return "pixels:" + make_absolute(name.removeprefix("pixels:"))
    location, _, attribute = name.rpartition(":")
    return (
        f"{Path(location).expanduser().resolve()}:{attribute}" if location.endswith(".py") else name
    )


def import_file(file: str | Path) -> ModuleType:
    """Imports a Python file. It is executed once for each version of its content."""
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"{file}: no such file")
    source = path.read_bytes()
    name = "exjax_file_" + hashlib.sha256(bytes(path) + source).hexdigest()[:16]
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except Exception as error:
            del sys.modules[name]
            raise InputError(f"{file}: {type(error).__name__}: {error}") from error
    return sys.modules[name]
