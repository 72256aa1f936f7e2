"""The table of recent calls, with a row for each kind of rank, that the HTML page shows."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from rankcheck.diagnosis.evidence import Evidence
from rankcheck.diagnosis.explain.activities import users_frames, word_op
from rankcheck.diagnosis.explain.alignment import Shift
from rankcheck.model import Finding
from rankcheck.report import Cell, Row

_MAX_COLUMNS = 8
_MAX_ROWS = 16


def build_timeline(evidence: Evidence, finding: Finding, shift: Shift | None) -> tuple[Row, ...]:
    """Columns are sequence numbers if the fault is on one channel. Otherwise they count back from 0."""
    fault = finding.calls[0].call
    one_channel = not fault.is_transfer and len({call.channel for _, call in finding.calls}) == 1
    at_fault = {(rank, call.serial) for rank, call in finding.calls}

    columns = set(range(fault.sequence - _MAX_COLUMNS + 1, fault.sequence + 1))
    if shift and shift.split.first - 1 not in columns:  # half for the split, and half for the fault
        half = range(_MAX_COLUMNS // 2)
        columns = {fault.sequence - step for step in half} | {shift.split.first - 1 + step for step in half}

    @cache
    def place(site: int) -> str:
        frames = users_frames(evidence.frames(site))
        return " < ".join(frame.place for frame in frames[:2])

    ahead = set(shift.ranks if shift else ())
    rows: dict[tuple[Cell, ...], list[int]] = {}
    for rank, state in sorted(evidence.states.items()):
        calls = list(state.history)
        if one_channel:
            calls = [call for call in calls if call.channel == fault.channel and call.sequence in columns]
        calls = calls[-_MAX_COLUMNS:]
        cells = {
            (column := call.sequence if one_channel else index + 1 - len(calls)): Cell(
                column, word_op(call), place(call.site), "fault" if (rank, call.serial) in at_fault else ""
            )
            for index, call in enumerate(calls)
        }
        if cells and shift and one_channel:
            split = shift.split
            site = split.own if rank in ahead else split.other
            cell = cells.get(split.first, Cell(split.first, split.op, place(site)))
            cells[split.first] = replace(cell, mark="split")
        if cells:
            rows.setdefault(tuple(cell for _, cell in sorted(cells.items())), []).append(rank)
    return tuple(Row(tuple(ranks), cells) for cells, ranks in rows.items())[:_MAX_ROWS]
