"""What a call is, how it is encoded, and when two calls disagree. No I/O."""

from rankcheck.fingerprint.diff import Difference, Value, agree, diff, diff_transfer, find_suspects, shared
from rankcheck.fingerprint.model import CollectiveFingerPrint, Splits
from rankcheck.fingerprint.rules import Arguments, TensorMeta, describe_call, memory_order
from rankcheck.fingerprint.splits import checksum

__all__ = [
    "Arguments",
    "CollectiveFingerPrint",
    "Difference",
    "Splits",
    "TensorMeta",
    "Value",
    "agree",
    "checksum",
    "describe_call",
    "diff",
    "diff_transfer",
    "find_suspects",
    "memory_order",
    "shared",
]
