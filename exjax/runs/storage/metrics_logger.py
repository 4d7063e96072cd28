"""A run's metrics: one CSV file for all seeds, and metric writers for each seed."""

import collections
import csv
import io
from collections.abc import Callable, Iterable
from pathlib import Path

from exjax.errors import InputError
from exjax.runs.storage.locks import acquire_file_lock
from exjax.runs.storage.metric_writers import MetricWriter
from exjax.utils.file_io import write_atomically

Row = dict[str, float]


def read_rows(path: Path) -> list[Row]:
    """Returns the complete rows. A killed process may have left a partial last row."""
    content = path.read_bytes() if path.exists() else b""
    try:
        text = content[: content.rfind(b"\n") + 1].decode("utf-8-sig")
        rows = [
            {key: (int if key in ("seed", "step") else float)(v) for key, v in row.items() if v}
            for row in csv.DictReader(io.StringIO(text))
        ]
    except (ValueError, TypeError, csv.Error) as error:
        raise InputError(f"{path}: not comma-separated numbers: {error!s:.200}") from error
    if not all({"seed", "step"} <= row.keys() for row in rows if row):
        raise InputError(f"{path}: a row has no seed or step")
    return [row for row in rows if row]


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    rows = list(rows)
    columns = ["seed", "step", *sorted(set().union(*rows) - {"seed", "step"})]
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(rows)


class MetricsLogger:
    def __init__(self, csv_path: Path, open_writers: Callable[[int], list[MetricWriter]]) -> None:
        self._csv_path, self._open_writers = csv_path, open_writers
        self._writers: dict[int, list[MetricWriter]] = {}

    def write_row(self, seed: int, step: int, metrics: Row) -> None:
        with acquire_file_lock(self._csv_path.with_name(".metrics.lock"), blocking=True):
            self._append_row({"seed": seed, "step": step} | metrics)
        if seed not in self._writers:
            self._writers[seed] = self._open_writers(seed)
        for writer in self._writers[seed]:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)

    def flush(self, seed: int) -> None:
        for writer in self._writers.get(seed, []):
            writer.flush()

    def close_seed(self, seed: int) -> None:
        for writer in self._writers.pop(seed, []):
            writer.close()

    def close(self) -> None:
        for seed in list(self._writers):
            self.close_seed(seed)

    def sort_rows(self) -> list[Row]:
        """Sorts the file by seed and step, so that it does not depend on thread timing."""
        rows = sorted(read_rows(self._csv_path), key=lambda row: (row["seed"], row["step"]))
        write_rows(self._csv_path, rows)
        return rows

    def _append_row(self, row: Row) -> None:
        with self._csv_path.open("r+", encoding="utf-8", newline="") as file:
            columns = next(csv.reader([file.readline()]))
            if row.keys() <= set(columns):
                file.seek(0, io.SEEK_END)
                csv.DictWriter(file, columns).writerow(row)
                return
        write_rows(self._csv_path, [*read_rows(self._csv_path), row])


def extract_curves(rows: list[Row], metric: str) -> dict[float, dict[float, float]]:
    """Returns the values of `metric` by seed and then by step."""
    curves: dict[float, dict[float, float]] = collections.defaultdict(dict)
    for row in rows:
        if metric in row:
            curves[row["seed"]][row["step"]] = row[metric]
    return curves
