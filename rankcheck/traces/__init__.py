"""What a job leaves on disk: write and read our traces, read Flight Recorder dumps, and diagnose either."""

from rankcheck.traces.format import TRACE_FORMAT, Event, Header, save_trace
from rankcheck.traces.saved import Saved, SavedJob, read_saved

__all__ = ["TRACE_FORMAT", "Event", "Header", "Saved", "SavedJob", "read_saved", "save_trace"]
