"""Writes a report's files, and replaces or removes only those that a report wrote."""

import contextlib
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from exjax.errors import InputError
from exjax.runs.storage.output_files import check_not_run_file
from exjax.utils.file_io import create_output

SIGNATURE = "<!-- Written by exjax report. -->"
#: Lists the checksum and name of each file that a report wrote, in the format of `sha256sum`.
MANIFEST = ".exjax-report.sha256"


def write_report_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Writes all of `files`, by name, or none. Removes an earlier report's remaining files."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is not a directory; choose another --out")
    previous_names = _find_report_files(directory)
    for name, content in files.items():
        check_not_run_file(path := directory / name)
        if name in previous_names or not path.exists():
            continue
        if not path.is_file() or path.read_bytes() not in (b"", content):
            raise InputError(
                f"{path} is not from an earlier report, or was edited; "
                "move it, or choose another --out"
            )

    manifest = b"".join(_format_entry(name, content) + b"\n" for name, content in files.items())
    with contextlib.ExitStack() as stack:
        for name, content in {MANIFEST: manifest, **files}.items():
            stack.enter_context(create_output(directory / name)).write_bytes(content)
    for name in previous_names - files.keys():
        (directory / name).unlink()


def _find_report_files(directory: Path) -> set[str]:
    """Returns the files that match the manifest, or else those that a signed report.md implies."""
    files = {path.name: path for path in directory.glob("*") if path.is_file()}
    if MANIFEST in files:
        entries = files[MANIFEST].read_bytes().splitlines()
        names = {entry.partition(b"  ")[2].decode(errors="replace") for entry in entries}
        return {
            n for n in names & files.keys() if _format_entry(n, files[n].read_bytes()) in entries
        }
    markdown = files["report.md"].read_text("utf-8", "replace") if "report.md" in files else ""
    if not markdown.startswith(SIGNATURE):
        return set()
    images = re.findall(r"^!\[(\w+)\]\(\1\.png\)$", markdown, re.MULTILINE)
    names = {"report.md", "report.tex", "scores.csv", "aggregates.csv"}
    return (names | {f"{image}.png" for image in images}) & files.keys()


def _format_entry(name: str, content: bytes) -> bytes:
    return f"{hashlib.sha256(content).hexdigest()}  {name}".encode()
