"""Observers of calls and steps. They watch a job through its session, and the engine knows none of them."""

from rankcheck.checks.timing import Stopwatch, watch_timing

__all__ = ["Stopwatch", "watch_timing"]
