"""Take one group's calls through the engine, on the caller's thread."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from threading import get_ident
from types import FrameType
from typing import Any, TypeVar

from rankcheck.capture import describe_ending, fsdp_module, is_from_backend, labels_by_thread
from rankcheck.engine import Call, Caller, Names, Request
from rankcheck.fingerprint import CollectiveFingerPrint
from rankcheck.model import AGREED, ASYNC, BLOCKING, CREATE, DISPUTED, MONITORED_BARRIER, Ending, Site, stable_hash
from rankcheck.wrapper.session import BACKEND_ERROR_SECONDS, TICK_SECONDS, Session

_Result = TypeVar("_Result")
_BRIEF_SECONDS = 60.0  # a wait that gives up by itself this soon may be a probe, so it proves no deadlock
_VERDICT_SECONDS = 5.0


def group_id(session: Session, key: str, members: Sequence[int]) -> int:
    return stable_hash(session.id, key, tuple(members))


class CheckedGroup:
    """Adapters describe a call as a `Request`, and hand it to `run` with the means to make it."""

    def __init__(self, session: Session, number: int, name: str, members: Sequence[int], timeout: float | None) -> None:
        self.session = session
        self._engine = session.engine
        self._callers = session.engine.ledger.callers
        self._strict = session.settings.mode != "watch"
        self._name_sites = session.settings.callsites_must_agree
        self._handled: tuple[int, Ending] | None = None
        with session.lock:
            self.group = session.engine.add_group(number, name, members, timeout)
        self.group.checked &= not session.closed

    def run(
        self, request: Request, frame: FrameType | None, forward: Callable[..., _Result], *arguments: Any
    ) -> tuple[_Result, Call | None]:
        """Check a call made from `frame`, then forward it. The `Call` is None if it went unchecked."""
        call = self._check(request, frame, forward, arguments) if self.group.checked else None
        if call is None:
            self.session.refuse_if_required()
            return forward(*arguments), None
        caller = self._callers[call.thread]
        try:
            if request.op == MONITORED_BARRIER:  # it blocks inside `forward`
                self._give_way(call)
                caller.brief = (request.timeout or 0) < _BRIEF_SECONDS
            result: Any = caller.keeps if call.made_early else forward(*arguments)
        except Exception as error:
            self._backend_failed(call, caller, error, waiting=request.op == CREATE or is_from_backend(error))
            raise
        finally:
            caller.waits_for, caller.brief = None, False
            self._give_way(call)
        return result, call

    def wait(self, call: Call, seconds: float | None, wait: Callable[..., _Result], *arguments: Any) -> _Result:
        """Make the backend's own wait for a call, as an edge in the wait-for graph."""
        if call.stopped_by:
            raise self.session.desync_error(call.stopped_by)
        ledger = self._engine.ledger
        caller = self._callers.get(get_ident()) or self._new_caller()
        if call.request.manner != BLOCKING:
            caller.since = ledger.clock()
            if call.request.is_transfer:  # for these it replaces the group's timeout
                call.own_timeout = seconds
            caller.brief = seconds is not None and seconds < _BRIEF_SECONDS
            if ledger.journal:
                with self.session.lock:
                    ledger.journal.waits(call)
        caller.waits_for = call
        try:
            result = wait(*arguments)
        except Exception as error:
            self._backend_failed(call, caller, error, waiting=seconds is None)
            raise
        finally:
            caller.waits_for, caller.brief = None, False
        call.completed = True
        if call.status == DISPUTED or call.stopped_by or ledger.journal:
            self.completed(call)
        return result

    def completed(self, call: Call) -> None:
        call.completed = True
        if journal := self._engine.ledger.journal:
            with self.session.lock:
                journal.changed(call)
        if call.status == DISPUTED:
            self.session.wait_while(lambda: call.status == DISPUTED, _VERDICT_SECONDS)
        if call.stopped_by:
            raise self.session.desync_error(call.stopped_by)

    def received_from(self, call: Call, source: int | None) -> None:
        """Say which global rank an any-source receive took its data from."""
        with self.session.guard(), self.session.lock:
            self._engine.transfers.received_from(call, source)

    def create(self, key: str, blocks: bool, frame: FrameType | None, make: Callable[[], _Result]) -> _Result:
        """Check the making of this group. Its members find each other under the name `key`."""
        note_creation(self.session, key, self.group.members, self.group.id, frame)
        manner = BLOCKING if blocks else ASYNC
        request = Request(CollectiveFingerPrint(op=CREATE), 0, manner=manner, held=blocks)
        try:
            result, call = self.run(request, frame, make)
        except BaseException as error:
            self.end("destroyed", error)
            raise
        if call and blocks:
            self.completed(call)
        return result

    def end(self, how: str, error: BaseException | None = None) -> None:
        """Note that this rank has "destroyed" or "unwrapped" the group."""
        with self.session.guard(), self.session.lock:
            self._engine.remove_group(self.group, describe_ending(how, error))

    def _check(
        self, request: Request, frame: FrameType | None, forward: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> Call | None:
        session, engine, call = self.session, self._engine, None
        caller = self._callers.get(get_ident()) or self._new_caller()
        if caller.pending:
            self._catch_up(caller, *caller.pending)
        try:
            site = session.sites.at(frame)
            names = None
            if labels_by_thread or site.is_orphan or site.fsdp_depth is not None or self._name_sites:
                site, names = self._name(request, site, frame)
            error = sys.exc_info()[1]
            handling = None if error is None else self._describe_handling(error)
            with session.lock:
                if not self.group.checked:
                    return None
                call = engine.post(self.group, request, site, caller, names, handling)
                caller.pending = call, forward, arguments
                # Even a call that is not held looks at what has come, so that it can be stopped in time.
                if call.status != AGREED and (self._strict or request.is_new):
                    request.is_new = False
                    held = call.hold_until > call.time
                    session.listen(TICK_SECONDS * held, imminent=held)
                while engine.holds(call):
                    session.listen(TICK_SECONDS if call.status != AGREED else 0.001)
                caller.pending = None
                if not call.stopped_by:
                    return call
                caller.waits_for = None
        except BaseException as failure:
            caller.waits_for = None
            if call:
                self._give_way(call)
            if not isinstance(failure, Exception):
                raise
            session.survive(failure)
            caller.pending = None
            return None
        raise session.desync_error(call.stopped_by)

    def _catch_up(self, caller: Caller, call: Call, forward: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        """Make the call whose hold a signal interrupted. Unchecked, it would have come before the handler ran."""
        caller.pending, caller.waits_for = None, call
        try:
            self.session.wait_while(lambda: self._engine.holds(call))
            if not call.stopped_by and call.request.op not in (CREATE, MONITORED_BARRIER) and not call.group.ending:
                caller.keeps, call.made_early = forward(*arguments), True
        finally:
            caller.waits_for = None
            self._give_way(call)

    def _new_caller(self) -> Caller:
        with self.session.lock:
            return self._callers.setdefault(get_ident(), Caller(get_ident()))

    def _give_way(self, call: Call) -> None:
        queue = call.channel.unforwarded
        if queue and queue[0] is call:
            del queue[0]  # without the lock: only its own thread removes a call, and this is atomic
        if queue:
            with self.session.lock:
                self._engine.withdraw(call)
                self.session.wake_followers()

    def _name(self, request: Request, site: Site, frame: FrameType | None) -> tuple[Site, Names | None]:
        thread = get_ident()
        module = None if site.fsdp_depth is None else fsdp_module(frame, site.fsdp_depth)
        if site.is_orphan and (borrowed := self.session.sites.borrowed(frame, request.on_device)):
            site = borrowed[0]
            thread = borrowed[1] if request.on_device else thread  # a callback's timing says nothing
        if request.op == CREATE:
            return site, None
        callsite = site.users_chain() if self._name_sites and not request.is_transfer else None
        names = (labels_by_thread.get(thread), module, callsite)
        return site, None if names == (None, None, None) else names

    def _describe_handling(self, error: BaseException) -> Ending | None:
        key = hash((id(error), type(error), error.__traceback__ and error.__traceback__.tb_lineno))
        if self._handled is None or self._handled[0] != key:
            self._handled = key, describe_ending("handling", error)
        return self._handled[1] if self._handled[1].exception else None

    def _backend_failed(self, call: Call, caller: Caller, error: Exception, waiting: bool) -> None:
        """Raise a report if there is one behind the backend's error. Otherwise that error stands."""
        session, engine = self.session, self._engine
        try:
            with session.lock:
                engine.withdraw(call)
                session.listen(0)
                departed = session.transport.gone | engine.ledger.farewells.keys()
                suspicious = call.status == DISPUTED or not departed.isdisjoint(call.group.members)
                if (waiting or suspicious) and not call.stopped_by and not engine.off:
                    caller.failed = True
                    engine.ledger.alarm(call)
                    seconds = _VERDICT_SECONDS if call.status == DISPUTED else BACKEND_ERROR_SECONDS
                    if call.request.op != MONITORED_BARRIER or call.status == DISPUTED:
                        session.wait_while(lambda: not call.stopped_by and not engine.off, seconds)
                if call.request.is_transfer and not (
                    call.stopped_by or caller.brief or waiting or call.peer in departed
                ):
                    # The backend has refused it, so our pairing of later sends and receives would be off.
                    engine.stand_down(f"the backend refused a {call.request.op} on rank {session.rank}")
        except Exception as failure:
            session.survive(failure)
        finally:
            caller.failed = False
        if call.stopped_by:
            ours = session.desync_error(call.stopped_by)
            if call.request.op != MONITORED_BARRIER:
                raise ours from error


def note_creation(session: Session, key: str, members: Sequence[int], number: int, frame: FrameType | None) -> None:
    """Remember a `new_group`, member or not: it may explain why a later one fails."""
    with session.guard(), session.lock:
        session.engine.note_creation(key, members, number, session.sites.at(frame))
