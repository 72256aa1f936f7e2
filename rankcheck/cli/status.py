"""`rankcheck status`: find one of this user's jobs on this host, and show what its ranks are doing."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from rankcheck._console import printable, say
from rankcheck._ranks import name_ranks
from rankcheck.diagnosis import describe_status
from rankcheck.helper import patience
from rankcheck.wrapper import Listing, ask_status, listings

_ANSWER_SECONDS = 3.0  # beyond the time that the survey itself may take
_MAX_TRIES = 8
_NO_JOB = "no checked job of yours is running on this host. Start one with RANKCHECK=1, and use the same TMPDIR here"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "job", nargs="?", default="", metavar="JOB", help="the start of a job's id; needed only if several are running"
    )


def main(arguments: argparse.Namespace) -> int:
    try:
        jobs, ended = _running_jobs()
    except OSError as error:
        say(f"cannot look for jobs: {error}")
        return 1
    chosen = {job: ranks for job, ranks in jobs.items() if job.startswith(arguments.job)}
    if len(chosen) == 1:
        return _show(*chosen.values())
    if chosen:
        print(f"{len(chosen)} jobs are running. Choose one with `rankcheck status JOB`:\n{_list(chosen)}")
        return 0
    for stale in sorted(job for job in ended if job.startswith(arguments.job)):
        say(f"job {stale} has ended without cleaning up, so it was killed or crashed")
    if jobs:
        say(f"no running job's id starts with {arguments.job!r}. These are running:")
        print(_list(jobs))
    else:
        say(_NO_JOB)
    return 1


def _running_jobs() -> tuple[dict[str, list[Listing]], set[str]]:
    """Return each job's ranks on this host, and the jobs that had only stale listings, now cleared away."""
    jobs: dict[str, list[Listing]] = {}
    stale = set()
    for listing in sorted(listings(), key=lambda listing: (listing.job, listing.rank)):
        if listing.is_stale():
            listing.remove()
            stale.add(listing.job)
        else:
            jobs.setdefault(listing.job, []).append(listing)
    return jobs, stale - jobs.keys()


def _list(jobs: dict[str, list[Listing]]) -> str:
    return "\n".join(
        printable(f"  {job}   {first.world_size} ranks   process {first.pid}   {first.command}")
        for job, (first, *_) in jobs.items()
    )


def _show(ranks: Sequence[Listing]) -> int:
    frozen = []
    for listing in ranks[:_MAX_TRIES]:
        try:
            evidence = ask_status(listing, _ANSWER_SECONDS + patience(listing.world_size))
        except TimeoutError:
            frozen.append(listing)
        except OSError:
            continue  # it ended just now
        else:
            print(describe_status(evidence), end="")
            return 0
    if frozen:
        who = name_ranks((listing.rank for listing in frozen), "does", "do")
        processes = ", ".join(str(listing.pid) for listing in frozen)
        say(f"job {ranks[0].job}: {who} not answer: stopped, frozen or holding the GIL (process {processes})")
    else:
        say(f"job {ranks[0].job} has ended")
    return 1
