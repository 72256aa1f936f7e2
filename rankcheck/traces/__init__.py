"""What a job leaves on disk: write and read our traces, read Flight Recorder dumps, and diagnose either."""

from rankcheck.traces.format import TRACE_FORMAT, Header, save_trace
from rankcheck.traces.saved import Saved, SavedJob, read_saved
from rankcheck.traces.writer import TraceWriter

__all__ = ["TRACE_FORMAT", "Header", "Saved", "SavedJob", "TraceWriter", "read_saved", "save_trace"]
