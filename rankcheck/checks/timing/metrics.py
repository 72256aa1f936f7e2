"""One rank's metrics, as a file for node_exporter's textfile collector."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from rankcheck.report import write_whole

_METRICS = {
    "calls_total": ("counter", "Collectives, sends and receives that the rank has made."),
    "waited_seconds_total": ("counter", "Time that the rank's host has spent waiting for its calls."),
    "straggler_seconds_total": ("counter", "Time that the rank has cost the job as a straggler."),
    "oldest_wait_seconds": ("gauge", "Age of the oldest call that the rank is waiting for."),
    "faults_total": ("counter", "Faults that have been reported to the rank."),
    "running": ("gauge", "1 until the rank leaves the job."),
    "updated_timestamp_seconds": ("gauge", "When this file was written. It stops if the rank is killed or frozen."),
}


def write_metrics(folder: str, job: str, rank: int, values: Mapping[str, Mapping[int, float]]) -> None:
    """`values` holds each metric by the rank that it is about. Raise OSError if the file cannot be written."""
    lines = []
    for name, (kind, meaning) in _METRICS.items():
        if by_rank := values.get(name):
            lines += [f"# HELP rankcheck_{name} {meaning}", f"# TYPE rankcheck_{name} {kind}"]
            lines += (f'rankcheck_{name}{{job_id="{job}",rank="{r}"}} {round(v, 3)}' for r, v in by_rank.items())
    Path(folder).mkdir(parents=True, exist_ok=True)
    write_whole(Path(folder, f"rankcheck-{job}-{rank}.prom"), "".join(line + "\n" for line in lines).encode())
