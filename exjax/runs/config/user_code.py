"""The user code that a config names, and the per-user allowlist of code that may be executed."""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import itertools
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from exjax.errors import InputError
from exjax.utils import imports, registry

#: The last component of every config key whose value can name code.
CODE_KEYS = ("method", "env", "name", "reward_function")

_allowed_in_process: set[str] = set()


class CodeReference(NamedTuple):
    key: str  # The dotted config key.
    location: str  # A file's path, or a module's name.
    attribute: str
    content_hash: str | None  # None if the file does not exist.


def find_code(config: Mapping[str, Any], prefix: str = "") -> Iterator[CodeReference]:
    """Yields the code outside exjax that `config` names, without importing it."""
    for key, value in config.items():
        if isinstance(value, Mapping) and key not in ("env_source", "env_kwargs"):
            yield from find_code(value, f"{prefix}{key}.")
        elif key in CODE_KEYS and isinstance(value, str | Path):
            name = (
                _extract_env_code(str(value)) if key == "env" else imports.make_absolute(str(value))
            )
            location, _, attribute = name.rpartition(":")
            if location.endswith(".py"):
                yield CodeReference(prefix + key, location, attribute, _hash_file(location))
            elif location and not _is_exjax_module(location):
                content_hash = _hash_module(location, attribute)
                yield CodeReference(prefix + key, location, attribute, content_hash)


def check_code_allowed(config: Mapping[str, Any], source: str | Path) -> None:
    """Raises `InputError` if the stored `config` of `source` names code that is not allowed."""
    for code in find_code(config):
        if code.content_hash is None or code.content_hash in _allowed_in_process:
            continue
        if not (_get_allowlist_directory() / code.content_hash).exists():
            raise InputError(
                f"the run's {code.key} would execute {code.location}, whose current content you "
                f"have not run on this machine; if you trust it, run: exjax allow "
                f"{shlex.quote(str(source))}"
            )


def add_to_allowlist(config: Mapping[str, Any]) -> list[str]:
    """Allows the current content of the code that `config` names, and returns its locations."""
    hashes = {code.content_hash: code.location for code in find_code(config) if code.content_hash}
    _allowed_in_process.update(hashes)
    for content_hash in hashes:
        _get_allowlist_directory().mkdir(parents=True, exist_ok=True)
        (_get_allowlist_directory() / content_hash).touch()
    return sorted(set(hashes.values()))


def _get_allowlist_directory() -> Path:
    """The directory has one empty file per hash, so concurrent processes need no lock."""
    return platformdirs.user_state_path("exjax") / "allowed_code"


def _extract_env_code(env_name: str) -> str:
    """Returns the `location:attribute` that `env_name` imports, or an empty string."""
    family, _, remainder = env_name.partition(":")
    if family == "pixels":
        return _extract_env_code(remainder)
    if family == "gymnasium":
        return remainder
    return "" if family in registry.ENVIRONMENTS else env_name


def _is_exjax_module(name: str) -> bool:
    return name.partition(".")[0] == "exjax" and not name.endswith("__main__")


def _hash_file(file: str) -> str | None:
    path = Path(file).expanduser().resolve()
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def _hash_module(name: str, attribute: str) -> str:
    """Hashes the module and its parent packages, which `find_spec(name)` would import."""
    digest = hashlib.sha256(f"{name}:{attribute}".encode())
    top_level, *submodules = itertools.accumulate(name.split("."), "{}.{}".format)
    spec = None
    if top_level != "__main__":  # The calling script may be edited between calls.
        with contextlib.suppress(ValueError):  # An empty name, or a module without a spec.
            spec = importlib.util.find_spec(top_level)
    while spec is not None:
        if spec.has_location and spec.origin:
            digest.update((_hash_file(spec.origin) or "").encode())
        if not (submodules and spec.submodule_search_locations):
            break
        # The last component alone, since a namespace package's spec looks up its imported parent.
        child = submodules.pop(0).rpartition(".")[2]
        search_path = list(spec.submodule_search_locations)
        spec = importlib.machinery.PathFinder.find_spec(child, search_path)
    return digest.hexdigest()
