"""Write a rank's trace as the job runs, so that it survives any signal."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from rankcheck._console import say
from rankcheck._records import pack
from rankcheck.engine import HISTORY, Call, Ledger, Snapshots, record_call, record_group, record_site
from rankcheck.model import CallsiteDivergence
from rankcheck.traces import Event, Header, save_trace

MAX_BYTES = 1 << 20  # of events; then the file starts again from a snapshot


class TraceJournal:
    def __init__(self, folder: Path, header: Header, ledger: Ledger, snapshots: Snapshots) -> None:
        self._folder = folder
        self._header = header
        self._ledger = ledger
        self._snapshots = snapshots
        self._file: int | None = None
        self._written = 0
        self._known: set[int] = set()  # the sites and groups that the file holds
        self._split_counts: dict[tuple[int, int, int], int] = {}

    def called(self, call: Call) -> None:
        if self._written > MAX_BYTES:
            self.rewrite()
            return
        call.peer = call.request.peer
        site = None if call.site.key in self._known else record_site(call.site)
        group = None if call.group.id in self._known else record_group(call.group)
        self._known.update((call.site.key, call.group.id))
        self._append(Event(call.serial, call=record_call(call, call.time), site=site, group=group))

    def changed(self, call: Call) -> None:
        splits = self._changed_splits(call) if self._ledger.splits else ()
        heard = call.counterpart
        self._append(Event(call.serial, status=call.status, completed=call.completed, heard=heard, splits=splits))

    def waits(self, call: Call) -> None:
        self._append(Event(call.serial, waits=True))

    def rewrite(self) -> None:
        self.close()
        try:
            path = save_trace(self._folder, self._header, self._snapshots.take(HISTORY), live=True)
            self._file = os.open(path, os.O_WRONLY | os.O_APPEND)
        except OSError as error:
            self._give_up(error)
        self._written = 0
        self._known.clear()
        self._split_counts.clear()

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _changed_splits(self, call: Call) -> tuple[CallsiteDivergence, ...]:
        """A reader could not count these itself: the ranks' files start again at different calls."""
        changed = []
        for key, (split, site, (count,)) in self._ledger.splits.items():
            if site.key == call.site.key and self._split_counts.get(key) != count:
                self._split_counts[key] = count
                changed.append(replace(split, count=count))
        return tuple(changed)

    def _append(self, event: Event) -> None:
        if self._file is not None:
            try:
                self._written += os.write(self._file, pack(event))
            except OSError as error:
                self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self.close()
        self._ledger.journal = None
        say(f"rank {self._ledger.rank} stops writing its trace, and is still checked: {error}")
