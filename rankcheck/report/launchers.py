"""When a report was made, and under which job of a scheduler or launcher."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Mapping

from rankcheck.report.model import Report

_IDENTIFIERS = {
    "slurm_job": "SLURM_JOB_ID",
    "slurm_step": "SLURM_STEP_ID",
    "slurm_restart_count": "SLURM_RESTART_COUNT",
    "run_id": "TORCHELASTIC_RUN_ID",
    "restart_count": "TORCHELASTIC_RESTART_COUNT",
    "pod": "POD_NAME",  # the last three are set by the pod's manifest, if at all
    "namespace": "POD_NAMESPACE",
    "node": "NODE_NAME",
}


def stamped(report: Report, environment: Mapping[str, str] = os.environ) -> Report:
    found = {key: environment[name] for key, name in _IDENTIFIERS.items() if environment.get(name)}
    if "KUBERNETES_SERVICE_HOST" in environment:
        found.setdefault("pod", socket.gethostname())
    return report.changed(time=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), launcher=found)
