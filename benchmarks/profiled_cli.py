"""The `exjax` command, which then prints its compile time, logging time and peak memory as JSON."""

import collections
import json
import sys
import time

import jax
import psutil

from exjax import cli
from exjax.runs.replica_group import ReplicaGroup

totals: dict[str, float] = collections.defaultdict(float)


def add_compile_time(event: str, duration_secs: float, **_: object) -> None:
    totals["compiling"] += duration_secs * event.endswith("backend_compile_duration")


def time_record(group: ReplicaGroup, record: object = ReplicaGroup.record_chunk) -> None:
    start_time = time.perf_counter()
    record(group)
    totals["recording"] += time.perf_counter() - start_time
    totals["peak"] = max(totals["peak"], psutil.Process().memory_info().rss)


jax.monitoring.register_event_duration_secs_listener(add_compile_time)
ReplicaGroup.record_chunk = time_record
status = cli.main(sys.argv[1:])
print(json.dumps(totals))
sys.exit(status)
