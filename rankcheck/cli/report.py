"""`rankcheck report`: show a saved report, or diagnose what a job has left behind."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from rankcheck._console import encodable, say
from rankcheck.report import Report, origin, render, render_page
from rankcheck.traces import Saved, SavedJob, read_saved

_MAX_LISTED = 5
_STDOUT = "-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="a report, a trace or a dump, or a folder of them"
    )
    parser.add_argument("--job", default="", help="the start of a job's id; by default the latest job is shown")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the report as JSON")
    form.add_argument(
        "--html", nargs="?", const=_STDOUT, metavar="FILE", help="write one self-contained page to FILE, or print it"
    )


def main(arguments: argparse.Namespace) -> int:
    try:
        page = Path(arguments.html) if arguments.html not in (None, _STDOUT) else None
        if page and page.is_file() and page.suffix not in (".html", ".htm"):  # a PATH that came after --html
            raise ValueError(f"--html would overwrite {page}. Name a file that ends in .html")
        saved = read_saved(arguments.paths)
        _say_what_is_unused(saved)
        if not saved.jobs:
            if not saved.unused or any(path.is_dir() for path in arguments.paths):
                say(f"found no report, trace or Flight Recorder dump in {', '.join(map(str, arguments.paths))}")
            return 1
        job = _choose(saved, arguments.job)
        report = job.report()
        _say_what_else_happened(job, report)
        if page:
            page.write_text(render_page(report), "ascii")
            say(f"wrote {page}")
        elif arguments.html or arguments.json:
            print(report.to_json() if arguments.json else render_page(report), end="")
        else:
            _say_where_it_is_from(report)
            print(encodable(render(report, sys.stdout), sys.stdout), end="")
    except BrokenPipeError:
        return 0
    except (ValueError, OSError) as error:
        say(str(error))
        return 1
    return 0


def _say_what_is_unused(saved: Saved) -> None:
    for path, reason in saved.unused[:_MAX_LISTED]:
        say(f"cannot use {path}: {reason}")
    if len(saved.unused) > _MAX_LISTED:
        say(f"cannot use {len(saved.unused) - _MAX_LISTED} more files")


def _say_what_else_happened(job: SavedJob, shown: Report) -> None:
    others = {report.headline: report for report in job.in_order() if report.headline != shown.headline}
    for report in list(others.values())[-_MAX_LISTED:]:
        say(f"also saved{report.time and ' at ' + report.time}: {report.headline}")


def _say_where_it_is_from(report: Report) -> None:
    """A folder may hold only an old warning, or an earlier job's report, and nothing of the ending in question."""
    if text := origin(report):
        say(text + ". It is a warning, and need not be why the job ended" * report.is_warning)


def _choose(saved: Saved, start: str) -> SavedJob:
    jobs = sorted(saved.jobs.values(), key=SavedJob.recency, reverse=True)
    chosen = [job for job in jobs if job.name.startswith(start)]
    if not chosen:
        raise ValueError(f"no job's id starts with {start!r}. These are here: {_names(jobs)}")
    if len(chosen) > 1:
        say(f"showing the latest of {len(chosen)} jobs, {chosen[0].name}. Choose with --job: {_names(chosen[1:])}")
    return chosen[0]


def _names(jobs: list[SavedJob]) -> str:
    return ", ".join([job.name for job in jobs[:_MAX_LISTED]] + ["..."] * (len(jobs) > _MAX_LISTED))
