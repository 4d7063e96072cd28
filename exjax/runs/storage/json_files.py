"""Reads and writes files that hold one JSON object. This module does not import JAX."""

import json
from pathlib import Path
from typing import Any

from exjax.errors import InputError
from exjax.utils.file_io import write_atomically


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise InputError(f"{path}: not a JSON object")
    return values


def write_json(path: Path, values: dict[str, Any]) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
