"""Say when a job failed for want of a GPU: with `--cpu`, at which line, and without it, that the option exists."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from rankcheck._console import printable
from rankcheck._launch.outcomes import Event, Outcomes
from rankcheck._ranks import name_ranks
from rankcheck.report import Report

_NO_CUDA = re.compile(
    r"not compiled with CUDA|doesn't have NCCL built in|Found no NVIDIA driver|No CUDA GPUs are available"
    r"|no GPUs found|Cannot access accelerator device|no accelerator (support|device)|has no attribute '_cuda_"
    r"|torch\.cuda\.is_available\(\) is False|No supported gpu backend|CUDAAccelerator` can not run"
    r"|without ATen_cuda|dummy base class|not linked with support for cuda"
)
_SPEAKS_OF_GPUS = re.compile(r"^(?!.*File \").*\b(gpus?|cuda|nccl|current_accelerator)\b", re.IGNORECASE | re.MULTILINE)


def lacks_gpus(outcomes: Outcomes, output: str) -> bool:
    """Say whether the output of a job that came to nothing puts that down to CUDA or NCCL not being there."""
    if _NO_CUDA.search(output):
        return True
    # Many programs look for GPUs first, and give up in words of their own.
    never_began = not outcomes.ranks("checking")
    return never_began and not os.path.exists("/dev/nvidiactl") and bool(_SPEAKS_OF_GPUS.search(output))


def what_needs_a_gpu(outcomes: Outcomes, reports: Sequence[Report], output: str) -> str:
    """Name the line that a CPU could not run, if the job's bad end comes of it. Otherwise return ""."""
    alike: dict[tuple[str, str], list[Event]] = {}
    for _, event in outcomes.events("needs_gpu"):
        alike.setdefault((event["what"], event["place"]), []).append(event)
    desynced = any(report.departure != "raised" for report in reports)
    for (what, place), events in alike.items():
        ranks = sorted({event["rank"] for event in events} - {None})
        # Where every rank has caught the error, the program has a fallback, and its desync is its own.
        parted = bool(reports and ranks) and not outcomes.ranks("checking") <= set(ranks)
        shown = not desynced and any(event["error"] in output for event in events)
        if parted or shown or any(event["fatal"] for event in events):
            who = f" ({name_ranks(ranks)})" if ranks else ""
            return printable(f"{what} needs a real GPU{who}" + (f", at {place}" if place else ""))
    return ""
