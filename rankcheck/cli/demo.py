"""`rankcheck demo`: run a real job with a planted bug, and show the report."""

from __future__ import annotations

import argparse
import os
import sys

from rankcheck._console import say
from rankcheck._launch import BACKENDS, EMBEDDED, GLOO, OUT, has_torch, to_console
from rankcheck.cli.samples import SCRIPT, run_sample, source, why_not_caught
from rankcheck.report import render

_RANKS = 3  # the fewest in which one can be outvoted
_TITLES = {GLOO: "torch with Gloo", EMBEDDED: "the embedded backend"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=BACKENDS, help="default: gloo if torch is installed, or else embedded")


def main(arguments: argparse.Namespace) -> int:
    if arguments.backend == GLOO and not has_torch():
        say("--backend gloo needs torch, which is not installed")
        return 2
    for backend in [arguments.backend] if arguments.backend else BACKENDS if has_torch() else [EMBEDDED]:
        listing = "".join(f"{n:4}  {line}".rstrip() + "\n" for n, line in enumerate(source(backend).splitlines(), 1))
        to_console(OUT, f"Running {SCRIPT} in {_RANKS} processes, on {_TITLES[backend]}. It has a bug.\n\n{listing}\n")
        result = run_sample(backend, _RANKS, os.environ)
        if result.interrupted_by:
            return 128 + result.interrupted_by
        if problem := why_not_caught(result):
            say(f"the demo did not work on {_TITLES[backend]}: {problem}. See `rankcheck doctor`.")
            continue
        to_console(OUT, render(result.reports[0], sys.stdout))
        to_console(OUT, "\nThe mismatch was caught. To check a program of your own: rankcheck run -n 4 train.py\n")
        return 0
    return 1
