"""How a rank has spent its time. This is what the ranks send to the one that compares them."""

from __future__ import annotations

from dataclasses import dataclass

from rankcheck._ranks import Spans

Place = tuple[str, int, str]  # a file, a line and a function


@dataclass(frozen=True)
class Timesheet:
    """One rank's account of a few slices of time. Slices count from the job's start, so no clocks are compared."""

    rank: int
    first: int  # slice
    waited: tuple[float, ...] = ()  # seconds, each wait in the slice in which it ended
    calls: tuple[int, ...] = ()
    partners: tuple[tuple[Spans, float], ...] = ()  # the groups and peers that it waited for most, with the seconds
    places: tuple[tuple[Place, int], ...] = ()  # the lines at which it was found most often while not waiting
    at_work: int = 0  # how often it was found in the program
    in_calls: int = 0  # how often it was found making a call, which is neither work nor a wait
    on_device: bool = False

    @property
    def end(self) -> int:
        return self.first + len(self.waited)
