"""Submits runs as Slurm jobs through submitit. A stopped job saves, and resumes when requeued."""

import dataclasses
import math
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exjax.commands import train
from exjax.errors import InputError, TrainingInterrupted, format_error
from exjax.runs.config.loading import split_parsed
from exjax.utils import imports

#: sbatch's own defaults, such as one core, are too small for a run.
DEFAULT_OPTIONS = {"job_name": "exjax", "time": 240, "cpus_per_task": 4, "signal_delay_s": 120}
MAX_TIMEOUTS = 100

#: In any other state, such as SUSPENDED, CONFIGURING or REQUEUE_HOLD, a job can still finish.
TERMINAL_STATES = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
}
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 1.0, 30.0
#: The time that an ended job's result may take to appear on a network file system.
RESULT_TIMEOUT_SECONDS = 15.0


def parse_time_limit(limit: Any) -> int:
    """Returns the minutes in an sbatch `--time` value, rounded up as Slurm does. 0 is no limit."""
    text = str(limit)
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return 0
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        raise InputError(
            f"slurm: time={text} must be MINUTES, MINUTES:SECONDS, HOURS:MINUTES:SECONDS or "
            "DAYS-HOURS[:MINUTES[:SECONDS]]"
        )
    days, fields = match[1], [int(field) for field in match[2].split(":")]
    if days is None and len(fields) < 3:
        fields.insert(0, 0)
    hours, minutes, seconds = (*fields, 0, 0)[:3]
    return (int(days or 0) * 24 + hours) * 60 + minutes + math.ceil(seconds / 60)


@dataclasses.dataclass
class SlurmJob:
    config: dict[str, Any]
    workdir: Path

    def __call__(self) -> str | None:
        """Trains the run, and returns its error message or None."""
        # submitit would requeue at once. It gets its signal after the run has saved.
        requeue_handler = signal.signal(
            signal.SIGUSR2, lambda *_: signal.raise_signal(signal.SIGINT)
        )
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            train.run(self.config, self.workdir)
        except KeyboardInterrupt as interrupt:
            # After SIGTERM, Slurm itself requeues a job that it has preempted.
            if not (
                isinstance(interrupt, TrainingInterrupted) and interrupt.signal == signal.SIGTERM
            ):
                signal.signal(signal.SIGUSR2, requeue_handler)
                signal.raise_signal(signal.SIGUSR2)
            sys.exit(128 + signal.SIGTERM)
        except Exception as error:
            return format_error(error)
        return None

    def checkpoint(self) -> Any:
        """Returns the submission that submitit requeues. All progress is in the run directory."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


class SlurmLauncher:
    def __init__(self, log_directory: Path, options: Mapping[str, Any]) -> None:
        """`options` are those of submitit's `SlurmExecutor`, such as `partition` and `time`."""
        imports.require_package("submitit", extra="slurm")
        import submitit

        parameters = DEFAULT_OPTIONS | {
            key: _unwrap_option(value) for key, value in options.items()
        }
        # submitit does arithmetic on the limit when it requeues, so it needs minutes.
        parameters["time"] = parse_time_limit(parameters["time"])
        try:
            self._executor = submitit.SlurmExecutor(log_directory, max_num_timeout=MAX_TIMEOUTS)
            self._executor.update_parameters(**parameters)
        except (RuntimeError, ValueError) as error:
            raise InputError(f"slurm: {' '.join(str(error).split())}") from error
        self._log_directory = log_directory

    def run_jobs(self, jobs: list[SlurmJob]) -> list[str | None]:
        """Submits `jobs` as one array, waits, and returns each job's error message or None."""
        try:
            handles = self._executor.submit_array(jobs)
        except RuntimeError as error:
            raise InputError(f"slurm refused the jobs: {' '.join(str(error).split())}") from error
        try:
            for job, handle in zip(jobs, handles, strict=True):
                print(f"Slurm job {handle.job_id}: {job.workdir}", file=sys.stderr, flush=True)
            return [self._wait_for_error(handle) for handle in handles]
        except KeyboardInterrupt:
            for handle in handles:
                handle.cancel(check=False)
            raise

    def _wait_for_error(self, handle: Any) -> str | None:
        state = self._wait_for_result(handle)
        if state is None and handle.exception() is None:
            return handle.result()
        return (
            f"Slurm job {handle.job_id} ended as {state or 'FAILED'}; "
            f"its log is in {self._log_directory}"
        )

    def _wait_for_result(self, handle: Any) -> str | None:
        """Returns None once the job has written its result, or its terminal state if it wrote none.

        submitit's own wait treats a suspended job as ended, and a preempted one as running.
        """
        interval, deadline = MIN_POLL_SECONDS, math.inf
        # Listing the directory, unlike `exists`, refreshes a network file system's cache.
        while handle.paths.result_pickle not in handle.paths.folder.iterdir():
            state = _fetch_job_state(handle.job_id)
            if state not in TERMINAL_STATES or _is_queued(handle.job_id):
                deadline = math.inf
            elif time.monotonic() >= deadline:
                return None if handle.paths.result_pickle.exists() else state
            else:
                deadline = min(deadline, time.monotonic() + RESULT_TIMEOUT_SECONDS)
            time.sleep(max(min(interval, deadline - time.monotonic()), 0))
            interval = min(1.5 * interval, MAX_POLL_SECONDS)
        return None


def _unwrap_option(option: Any) -> Any:
    """A number keeps its command-line spelling, since `account=1e3` is a name."""
    value, text = split_parsed(option)
    return text if text and type(value) in (int, float) and str(value) != text else value


def _fetch_job_state(job_id: str) -> str:
    """Returns the job's state in `sacct`, without a suffix such as in `CANCELLED by 1000`."""
    from submitit.slurm.slurm import SlurmInfoWatcher

    # A new watcher, since a watcher stops polling a job that it considers ended.
    return re.split(r"[ +]", SlurmInfoWatcher().get_state(job_id, mode="force"))[0]


def _is_queued(job_id: str) -> bool:
    """`sacct` shows a requeued job as PREEMPTED or NODE_FAIL until it is eligible to run again."""
    command = ["squeue", "--noheader", "--format=%T", f"--jobs={job_id}"]
    try:
        states = subprocess.run(command, capture_output=True, text=True).stdout.split()
    except FileNotFoundError:
        return False
    return not TERMINAL_STATES.issuperset(states)
