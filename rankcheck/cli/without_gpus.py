"""What `--cpu`, or the lack of it, changes in a verdict."""

from __future__ import annotations

import re
from dataclasses import replace

from rankcheck._launch import Result, lacks_gpus, what_needs_a_gpu
from rankcheck.cli.verdict import Exit, Verdict

_HINT = "The program seems to need CUDA or NCCL. To check it on this machine's CPUs, use rankcheck run --cpu."
_ADVICE = "--cpu cannot stand in for that. Switch it off for this run, or check the job on GPUs."
_IMPORT_ADVICE = "\nIf this run only imports the package and calls none of its kernels, installing it may be enough."


def amend(verdict: Verdict, result: Result, cpu: bool) -> Verdict:
    output = result.stdout + result.stderr
    if cpu and verdict.code in (Exit.FAILED, Exit.DESYNC, Exit.UNCHECKED):
        if reason := what_needs_a_gpu(result.outcomes, result.reports, output):
            is_import = re.search(r"   (import|from) ", reason)
            return Verdict(Exit.FAILED, "program failed", reason, details=_ADVICE + _IMPORT_ADVICE * bool(is_import))
    elif not cpu and verdict.code in (Exit.FAILED, Exit.UNCHECKED) and lacks_gpus(result.outcomes, output):
        return replace(verdict, details="\n".join(filter(None, [verdict.details, _HINT])))
    return verdict
