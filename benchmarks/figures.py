"""One measured figure, and how it is shown."""

import statistics
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Figure:
    what: str
    samples: list[float] = field(default_factory=list)
    unit: str = ""
    target: float | None = None  # at most

    @property
    def value(self) -> float:
        return statistics.median(self.samples)

    def row(self) -> str:
        spread = f"{min(self.samples):.4g} to {max(self.samples):.4g}" if len(self.samples) > 1 else ""
        verdict = "" if self.target is None else f"{self.target:g}, {'met' if self.value <= self.target else 'MISSED'}"
        return f"| {self.what} | {self.value:.4g} {self.unit} | {spread} | {verdict} |"
