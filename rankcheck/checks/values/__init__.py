"""Find replicas that drift, the rank that made the first NaN, and ranks that read the same data.

Nothing here touches a tensor. An adapter computes checksums and hands them over as plain numbers.
"""

from rankcheck.checks.values.exemptions import allow_drift, exempt_modules, is_exempt
from rankcheck.checks.values.nonfinite import Reduction
from rankcheck.checks.values.observer import ValueChecks
from rankcheck.checks.values.replicas import ReplicaSet
from rankcheck.checks.values.same_data import SAME_DATA_STEPS
from rankcheck.checks.values.schedule import Allowance
from rankcheck.checks.values.snapshots import UNREAD, Basis, Event, EventKind, Moment, Snapshot, Story, to_column

__all__ = [
    "SAME_DATA_STEPS",
    "UNREAD",
    "Allowance",
    "Basis",
    "Event",
    "EventKind",
    "Moment",
    "Reduction",
    "ReplicaSet",
    "Snapshot",
    "Story",
    "ValueChecks",
    "allow_drift",
    "exempt_modules",
    "is_exempt",
    "to_column",
]
