"""The engine: check each call, then forward it; and keep watch for hangs.

`Engine` is a state machine with no threads, sockets or clock of its own, so that it can be simulated.
`Session` gives it those, and `ProcessGroupWrapper` is the way in for one group's calls.
"""

from rankcheck.wrapper.labels import label
from rankcheck.wrapper.process_group import ProcessGroupWrapper

__all__ = ["ProcessGroupWrapper", "label"]
