"""Name the ranks that do not reach `init_process_group`, while the others are stuck inside torch."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch.distributed as dist

from rankcheck._ranks import name_ranks
from rankcheck._threads import OWN_THREAD
from rankcheck.capture import stack_of
from rankcheck.diagnosis import users_frames
from rankcheck.errors import DesyncTimeoutError, also
from rankcheck.helper import WORLD, Rendezvous
from rankcheck.report import Activity, Report, publish_report, show_report
from rankcheck.settings import Settings
from rankcheck.wrapper import note_fault

_USUAL_SKEW_SECONDS = 5.0  # a client that comes before its store backs off for seconds
_Result = TypeVar("_Result")


def watch(
    rendezvous: Rendezvous, store: Any, settings: Settings, timeout: float, step: Callable[[], _Result]
) -> _Result:
    """Run a step that waits for every rank. Warn if it is slow, and give its timeout a report."""
    began = time.monotonic()
    frame: FrameType | None = sys._getframe()

    def describe(client: Any, kind: str) -> Report | None:
        absent = rendezvous.absent(client)
        if absent[:1] == [0] and client.check([f"{rendezvous.name}/hosting"]):
            del absent[0]
        if not absent:
            return None
        present = tuple(sorted(set(rendezvous.members).difference(absent)))
        waiting = Activity(present, "init_process_group", frames=users_frames(stack_of(frame)), waits_for=tuple(absent))
        return Report(
            kind,
            f"{kind}: {name_ranks(absent, 'has', 'have')} not reached init_process_group after "
            f"{time.monotonic() - began:.0f} s",
            suspects=tuple(absent),
            activities=(waiting,),
            advice=(
                "Check that those processes were started, with this MASTER_ADDR, MASTER_PORT and WORLD_SIZE, and "
                "look in their logs. A rank that runs without rankcheck is counted among them.",
            ),
            job=(job := client.compare_set(f"{rendezvous.name}/job", "", os.urandom(4).hex()).decode()),
            id=job,
        )

    def warn() -> None:
        with contextlib.suppress(RuntimeError):
            client = store.clone()  # the main thread is blocking the original
            if client.add(f"{rendezvous.name}/warned", 1) == 1 and (report := describe(client, "warning")):
                show_report(report)

    patience = max(settings.warn_after, min(_USUAL_SKEW_SECONDS, timeout / 2))
    timer = threading.Timer(min(patience, threading.TIMEOUT_MAX), warn)
    timer.name, timer.daemon = OWN_THREAD, True
    if settings.warn_after < math.inf:
        timer.start()
    try:
        return step()
    except RuntimeError as error:
        report = None
        if time.monotonic() - began > 0.9 * timeout:
            with contextlib.suppress(RuntimeError):
                report = describe(store, "timeout")
        if report is None:
            raise
        report = publish_report(report, settings.directory, report.id)
        note_fault(report)
        ours = also(DesyncTimeoutError, type(error) if isinstance(error, dist.DistError) else dist.DistError)(
            report.summary()
        )
        ours.report = report
        raise ours from error
    finally:
        timer.cancel()
        if timer.ident:
            timer.join(5.0)
        frame = None  # the cycle would keep the group alive after it is destroyed


def host_store(settings: Settings, arguments: dict[str, Any], make: Callable[[], _Result]) -> _Result:
    """Watch rank 0, whose store does not return until all have connected. A second handle shares its server."""
    try:
        size, timeout = arguments["world_size"], arguments["timeout"]
        if size < 2 or not arguments["port"]:
            raise ValueError("nobody to wait for")
        server = dist.TCPStore(
            arguments["hostname"],
            arguments["port"],
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            multi_tenant=True,
            use_libuv=arguments.get("use_libuv", True),
        )
        store = dist.PrefixStore("default_pg", server)
        rendezvous = Rendezvous(store, WORLD, 0, range(size), visiting=False)
        store.set(f"{rendezvous.name}/hosting", "1")
    except (RuntimeError, ValueError, KeyError, TypeError):
        return make()
    return watch(rendezvous, store, settings, timeout.total_seconds(), make)
