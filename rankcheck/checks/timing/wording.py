"""Put into words who the job waits for."""

from __future__ import annotations

import statistics
from collections.abc import Mapping

from rankcheck._ranks import fold, name_ranks
from rankcheck.capture import for_reading
from rankcheck.checks.timing.stragglers import Straggler, Stretch
from rankcheck.model import Frame, PeerInfo, stable_hash
from rankcheck.report import WARNING, Activity, Process, Report, Waiting

_MAX_HOSTS = 3
_SHARE_STEP = 0.05  # ranks whose waits differ by less share an entry


def sentence(stretch: Stretch, peers: Mapping[int, PeerInfo]) -> str:
    """Return one sentence on a stretch, or "" if there is nothing to say."""
    last = f"the last {_word_seconds(stretch.seconds)}"
    if stretch.on_device:
        unknown = "waits on the device are not measured"
        if not (odd := stretch.odd_host) or not (frame := _frame(odd)):
            return f"{unknown}, so no straggler is named"
        return (
            f"{name_ranks(odd.ranks)}'s host spent {odd.cost:.0%} more of {last} at {frame.place} than any other; "
            f"that may cost nothing, and {unknown}"
        )
    if straggler := stretch.straggler:
        hosts = sorted({peers[rank].host for rank in straggler.ranks})
        where = ", ".join(hosts) if len(hosts) <= _MAX_HOSTS else f"{len(hosts)} hosts"
        text = f"{name_ranks(straggler.ranks)} on {where} cost the job {straggler.cost:.0%} of {last}"
        if not (frame := _frame(straggler)):
            return f"{text}; no one line accounts for that time"
        function = "" if frame.function == "<module>" else f" in {frame.function}"
        return f"{text}; {'they spend' if straggler.ranks[1:] else 'it spends'} that time at {frame.place}{function}"
    if len(stretch.waited) < 2:
        return ""
    text = f"the ranks waited {statistics.median(stretch.waited.values()):.0%} of {last}"
    if stretch.pauses_move:
        return f"{text}, for pauses that move from rank to rank"
    return f"{text}; no one rank is always behind"


def straggler_report(stretch: Stretch, straggler: Straggler, peers: Mapping[int, PeerInfo], job: str) -> Report:
    frame, waited = _frame(straggler), stretch.waited
    alike = fold(waited.keys() - set(straggler.ranks), lambda rank: round(waited[rank] / _SHARE_STEP))
    sides = [straggler.ranks, *map(tuple, alike.values())]
    shares = [statistics.fmean(waited[rank] for rank in ranks) for ranks in sides]
    return Report(
        WARNING,
        f"warning: {sentence(stretch, peers)}",
        suspects=straggler.ranks,
        activities=tuple(
            Activity(ranks, f"waited {share:.0%} of the time", frames=(frame,) if frame and not index else ())
            for index, (ranks, share) in enumerate(zip(sides, shares))
        ),
        processes=Process.of(peers, straggler.ranks),
        notes=("The job goes on. This is said again only if the rank, the line or the cost changes.",),
        waits=tuple(Waiting(ranks, round(share * stretch.seconds, 2)) for ranks, share in zip(sides, shares)),
        job=job,
        id=f"{stable_hash(job, straggler):016x}",
    )


def _frame(straggler: Straggler) -> Frame | None:
    return for_reading((Frame(*straggler.place),))[0] if straggler.place else None


def _word_seconds(seconds: float) -> str:
    return {60: "minute", 120: "2 minutes"}.get(round(seconds), f"{seconds:.0f} s")
