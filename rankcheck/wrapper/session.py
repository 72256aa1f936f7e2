"""The engine in a real process: its lock, its sockets and its background thread."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import TypeVar

from rankcheck._threads import own_thread
from rankcheck.capture import Sites, module_of
from rankcheck.engine import Engine
from rankcheck.errors import ERROR_FOR_KIND, DesyncError, DistError, NotCheckedError, also
from rankcheck.helper import FAREWELL, GUEST, STATUS, Message, TcpTransport
from rankcheck.model import Endpoint, PeerInfo
from rankcheck.report import Report
from rankcheck.settings import Settings
from rankcheck.traces import TRACE_FORMAT, Header
from rankcheck.wrapper.process_host import Library, ProcessHost
from rankcheck.wrapper.registry import Listing, answer_status

TICK_SECONDS = 0.05
BACKEND_ERROR_SECONDS = 4.0  # for a report on it: enough to go around a frozen leader and look twice
_MAX_UNSENT_BYTES = 8 << 20
_Error = TypeVar("_Error", bound=DistError)


class Session:
    """One process's helper, shared by all its groups. `lock` guards the engine and the transport."""

    def __init__(self, rank: int, world_size: int, settings: Settings, library: Library) -> None:
        self.rank = rank
        self.world_size = world_size
        self.settings = settings
        self.library = library
        self.pid = os.getpid()
        self.lock = threading.RLock()
        self.sites = Sites(sys._getframe())
        self.transport = TcpTransport(rank, self, _MAX_UNSENT_BYTES)
        self.host = ProcessHost(settings, library, self.header, self.deliver)
        self.engine = Engine(settings, self.transport, self.host, time.monotonic)
        self.endpoint: Endpoint | None = None
        self.listing: Listing | None = None
        self.id = 0  # of the rendezvous that covered every rank
        self.closed = False
        self._started = time.time()
        self._changed = threading.Condition(self.lock)
        self._poller: int | None = None
        self._followers = 0
        self._broken_early: list[int] = []
        self._stop = threading.Event()
        self._thread = own_thread(self._serve)

    def start(self) -> None:
        if not self._thread.ident:
            with self.lock:
                self._thread.start()
                for peer in self._broken_early:
                    self.engine.on_broken(peer)

    def header(self, rank: int) -> Header:
        peer = self.engine.roster.peers.get(rank, PeerInfo(rank))
        where = (peer.host, peer.pid, peer.device)
        ignore = tuple(sorted(self.settings.ignore))
        job = self.engine.roster.job
        return Header(TRACE_FORMAT, job, rank, self.world_size, *where, self.settings.mode, ignore, self._started)

    def listen(self, seconds: float, imminent: bool = False) -> None:
        """Handle what peers have sent, waiting up to `seconds` for something. Hold `lock` to call this.

        Whoever needs an answer reads the sockets itself, since a hand-off between threads costs more than
        the exchange. Further threads wait for that one.
        """
        if self._poller is None:
            self._poller = threading.get_ident()
            try:
                # As Condition.wait does: let go of every level, and take them back whatever signal comes.
                levels = self.lock._release_save()  # type: ignore[attr-defined]
                try:
                    events = self.transport.wait(seconds, imminent)
                finally:
                    self.lock._acquire_restore(levels)  # type: ignore[attr-defined]
            finally:
                self._poller = None
            try:
                self.transport.serve(events)
            finally:
                if self._followers:
                    self._changed.notify_all()
        elif self._poller == threading.get_ident():  # a signal handler has interrupted this thread's wait
            self._changed.wait(min(seconds, 0.002))
            self.transport.serve(self.transport.everything())
        elif seconds:
            self._followers += 1
            try:
                self._changed.wait(seconds)
            finally:
                self._followers -= 1

    def wake_followers(self) -> None:
        with self.lock:
            self._changed.notify_all()

    def wait_while(self, condition: Callable[[], object], seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        with self.lock:
            while not self.closed and condition() and (left := deadline - time.monotonic()) > 0:
                self.listen(min(left, TICK_SECONDS))

    def deliver(self) -> None:
        """Give what is owed to peers a moment to leave, and take this rank off the list of running jobs."""
        self.wait_while(self.transport.has_unsent, 1.0)
        if self.listing:
            self.listing.remove()

    def close(self) -> None:
        self._stop.set()
        if self._thread.ident and self._thread is not threading.current_thread():
            self._thread.join(5.0)
        with self.lock:
            self.closed = True
            for group in self.engine.ledger.groups.values():
                group.checked = False
            for call in list(self.engine.ledger.open.values()):
                call.hold_until = 0.0
            if self.listing:
                self.listing.remove()
            self.transport.close()
            held = [call for call in self.engine.ledger.awaited() if call.thread != threading.get_ident()]
        # A daemon thread that woke in the check while Python shuts down would abort the process.
        if held := [call for call in held if not call.forwarded]:
            deadline = time.monotonic() + 2.0
            while not all(call.forwarded or call.stopped_by for call in held) and time.monotonic() < deadline:
                time.sleep(TICK_SECONDS)
            time.sleep(2 * TICK_SECONDS)

    def error(self, kind: type[_Error], message: str) -> _Error:
        return also(kind, self.library.error)(message)

    def desync_error(self, report: Report) -> DesyncError:
        """Return the exception for a report, which then counts as delivered to this rank."""
        self.engine.verdicts.pending_error = None
        error = self.error(ERROR_FOR_KIND[report.kind], report.summary())
        error.report = report
        return error

    def refuse_if_required(self) -> None:
        if self.engine.off and self.settings.required:
            message = f"rankcheck: RANKCHECK_REQUIRED is set, and checking has stopped: {self.engine.off}"
            raise self.error(NotCheckedError, message)

    def survive(self, error: Exception) -> None:
        """Stop checking after a bug of ours, unless the exception is really the user's."""
        if _came_from_a_signal_handler(error):
            raise error
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{os.path.basename(place.filename)}:{place.lineno}"
        with self.lock, contextlib.suppress(Exception):
            self.engine.stand_down(f"rankcheck itself failed on rank {self.rank}: {error!r} at {where}")

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Run a block of our own code, which must not break the job. It is too slow for the way of a call."""
        try:
            yield
        except Exception as error:
            self.survive(error)

    def interrupt_stuck_groups(self) -> None:
        verdicts = self.engine.verdicts
        while verdicts.to_interrupt:
            with contextlib.suppress(IndexError):  # the main thread does this too as it leaves
                if not verdicts.to_interrupt.pop().interrupt():
                    verdicts.could_not_interrupt()

    def on_message(self, peer: int, message: Message) -> None:
        kind = message[0]
        if peer == GUEST:
            if kind == STATUS:
                answer_status(self.engine, lambda reply: self.transport.send((GUEST,), (STATUS, reply)))
            return
        if kind == FAREWELL:
            self.transport.expect_end(peer)
        self.engine.on_message(peer, message)

    def on_gone(self, peer: int) -> None:
        self.engine.on_gone(peer)

    def on_broken(self, peer: int) -> None:
        if self._thread.ident:
            self.engine.on_broken(peer)
        else:  # if the rendezvous fails, that says why, and the rank that found the cause says it best
            self._broken_early.append(peer)

    def _serve(self) -> None:
        # Between ticks this thread leaves the sockets alone, so a healthy call never wakes it.
        pause = 0.0
        while not self._stop.wait(pause):
            pause = TICK_SECONDS
            with self.guard():
                with self.lock:
                    prompt = self.engine.is_needed_promptly() and self._poller is None
                    self.listen(TICK_SECONDS if prompt else 0)
                    self.transport.tidy()
                    self.engine.tick()
                    if self._poller is None and self.engine.is_needed_promptly():
                        pause = 0.0
                    if self._followers:
                        self._changed.notify_all()
                self.interrupt_stuck_groups()


def _came_from_a_signal_handler(error: Exception) -> bool:
    """Recognise a handler by its argument: the frame that it interrupted."""
    for interrupted, frame in pairwise(frame for frame, _ in traceback.walk_tb(error.__traceback__)):
        values = [v for value in frame.f_locals.values() for v in (value if type(value) is tuple else (value,))]
        if not module_of(frame).startswith("rankcheck.") and any(value is interrupted for value in values):
            return True
    return False
