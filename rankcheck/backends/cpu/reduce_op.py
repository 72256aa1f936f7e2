"""The reduce ops of array calls, and the dtypes that each takes."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np


class ReduceOp(enum.Enum):
    """How a reduction combines values. `ReduceOp.PREMUL_SUM(factor)` scales this rank's before the sum."""

    SUM = 0
    AVG = 1
    PRODUCT = 2
    MIN = 3
    MAX = 4
    BAND = 5
    BOR = 6
    BXOR = 7
    PREMUL_SUM = 8

    def __call__(self, factor: float) -> PremulSum:
        if self is not ReduceOp.PREMUL_SUM:
            raise TypeError(f"only PREMUL_SUM takes a factor, not {self.name}")
        return PremulSum(float(factor))


@dataclass(frozen=True)
class PremulSum:
    factor: float
    name = "PREMUL_SUM"


Reduction = ReduceOp | PremulSum

# NumPy's kinds: boolean, signed, unsigned, float, complex.
_KINDS = {"SUM": "biufc", "AVG": "fc", "PREMUL_SUM": "fc", "BAND": "biu", "BOR": "biu", "BXOR": "biu"}


def check_reduction(op: object, dtype: object) -> None:
    if not isinstance(op, (ReduceOp, PremulSum)):
        raise TypeError(f"op must be a rankcheck.distributed.ReduceOp, not {op!r}")
    if op is ReduceOp.PREMUL_SUM:
        raise ValueError("PREMUL_SUM needs its factor, as in ReduceOp.PREMUL_SUM(0.5)")
    if isinstance(dtype, np.dtype) and dtype.kind not in _KINDS.get(op.name, "biuf"):
        raise ValueError(f"ReduceOp.{op.name} cannot combine arrays of {dtype}")
