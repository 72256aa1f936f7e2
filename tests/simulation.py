"""Run programs on real engines over an in-memory network, with a make-believe clock and backend.

A program is a list of steps for each rank:
    ("collective", group, op, size, root, handle)   handle is None for a blocking call
    ("send" | "recv", group, peer, tag, size, handle)
    ("wait", handle), ("sleep", seconds), ("exit",), ("kill",)
"""

import random
from collections import Counter, defaultdict

from rankcheck.engine.calls import Caller, Request
from rankcheck.engine.engine import Engine
from rankcheck.fingerprint import Arguments, TensorMeta, describe_call
from rankcheck.helper.memory import MemoryNetwork
from rankcheck.model.frames import Frame
from rankcheck.model.peers import PeerInfo
from rankcheck.model.records import ASYNC, BLOCKING, DISPUTED, Ending
from rankcheck.model.sites import Site
from rankcheck.settings import Settings

TICK = 0.05


class SimulatedHost:
    def __init__(self, job, rank):
        self.job, self.rank = job, rank

    def threads(self, ledger):
        return [], []

    def stack(self):
        return ()

    def scopes(self, thread):
        return ()

    def device(self):
        return "cpu"

    def publish(self, report, occasion, states):
        self.job.reports.setdefault(occasion, (self.job.now, report))
        return report

    def warn(self, report):
        self.job.warnings.append(report)

    def say_once(self, topic, text):
        self.job.said.setdefault(topic, text)

    def terminate(self):
        self.job.end(self.rank, "terminated")


class Simulation:
    """The backend is like Gloo: a send needs its receive, and a gather's sender needs only the root."""

    def __init__(self, groups, programs, mode="strict", seed=0, lag=0.0, timeout=None, warn_after=60.0):
        size = len(programs)
        self.now, self.reports, self.warnings, self.said, self.endings = 1000.0, {}, [], {}, {}
        self.random, self.lag, self.frozen = random.Random(seed), lag, set()
        self.network = MemoryNetwork(size)
        self.engines, self._running, self._sites = [], {}, {}
        self._issued = defaultdict(Counter)  # by queue, how many calls each rank has given the backend
        settings, cards = Settings(mode=mode, warn_after=warn_after), {r: PeerInfo(r, "host", r) for r in range(size)}
        for rank in range(size):
            engine = Engine(settings, self.network.transports[rank], SimulatedHost(self, rank), lambda: self.now)
            engine.roster.peers, engine.roster.ranks, engine.roster.whole = cards, range(size), True
            mine = {n: engine.add_group(n, f"g{n}", m, timeout) for n, m in enumerate(groups) if rank in m}
            self.engines.append(engine)
            self.network.receivers[rank] = engine
            self._running[rank] = self._rank(rank, engine, mine, programs[rank])

    def run(self, seconds=120.0):
        deadline = self.now + seconds
        while self._running and self.now < deadline:
            for _ in range(8):
                moved = [self._step(rank) for rank in list(self._running) if rank not in self.frozen]
                if not self.network.deliver(lambda: self.random.random() < self.lag) and not any(moved):
                    break
            self.now += TICK
            for rank in list(self._running):
                if rank not in self.frozen:
                    self.engines[rank].tick()
        return self

    @property
    def report(self):
        return next((report for _, report in self.reports.values()), None)

    def freeze(self, rank):
        class Deaf:
            on_message = on_gone = staticmethod(lambda *message: None)

        self.frozen.add(rank)
        self.network.receivers[rank] = Deaf()

    def end(self, rank, how):
        if rank in self._running:
            self.endings[rank] = how
            del self._running[rank]
            self.network.end(rank)

    def _step(self, rank):
        try:
            return rank in self._running and next(self._running[rank])
        except StopIteration as stop:
            self.end(rank, stop.value)
            return True

    def _rank(self, rank, engine, groups, program):
        """Yield whether there was progress. Return how the rank ended."""
        caller = engine.ledger.callers[0] = Caller(0)
        handles, how = {}, "done"
        for kind, *details in program:
            if kind == "exit":
                break
            if kind == "kill":
                return "killed"
            if kind == "sleep":
                yield from self._until(lambda: False, details[0])
                continue
            if kind == "wait":
                call, is_done = handles[details[0]]
                caller.since = self.now
            else:
                group, handle = groups[details[0]], details[-1]
                request, queues = self._describe(rank, group, kind, details)
                site = self._site(request.op)
                call = engine.post(group, request, site, caller)
                yield True
                yield from self._until(lambda call=call: not engine.holds(call))
                engine.withdraw(call)
                caller.waits_for = None
                if not call.stopped_by:
                    is_done = self._issue(rank, *queues)
                    handles[handle] = call, is_done
                    if handle is not None:
                        continue
            if not call.stopped_by:
                caller.waits_for = call
                while not (call.stopped_by or is_done()):
                    if is_done.has_failed() and not caller.failed:  # Gloo's connection to that rank has closed
                        caller.failed = True
                        engine.ledger.alarm(call)
                    yield False
                yield True
                caller.waits_for, call.completed = None, not call.stopped_by
            if call.stopped_by:
                engine.verdicts.pending_error, how = None, "raised"
                break
        ending = engine.ledger.ending = Ending("exited", "DesyncError" * (how == "raised"), ours=how == "raised")
        unsettled = engine.ledger.open.values()
        yield from self._until(lambda: not any(c.completed or c.must_be_matched for c in unsettled), 2)
        yield from self._until(lambda: not any(c.status == DISPUTED for c in unsettled), 8)
        engine.say_farewell(ending)
        return "raised" if engine.verdicts.pending_error else how

    def _until(self, condition, seconds=1e9):
        deadline = self.now + seconds
        while not condition() and self.now < deadline:
            yield False
        yield True

    def _site(self, op):
        if op not in self._sites:
            self._sites[op] = Site((Frame("train.py", len(self._sites) + 1, "main"),))
        return self._sites[op]

    def _describe(self, rank, group, kind, details):
        position, members = group.route.position, group.members
        manner = BLOCKING if details[-1] is None else ASYNC
        if kind == "collective":
            _, op, size, root, _ = details
            call = Arguments(position, len(members), [TensorMeta((size,), "float32")], root=root)
            needs = [members[root]] if op == "gather" and root != position else members
            return Request(describe_call(op, call), position, "", manner), (group.id, needs)
        _, peer, tag, size, _ = details
        call = Arguments(position, len(members), [TensorMeta((size,), "float32")])
        pair = (rank, peer) if kind == "send" else (peer, rank)
        return Request(describe_call(kind, call), position, "", manner, peer=peer, tag=tag), (
            (group.id, *pair, tag),
            [peer],
        )

    def _issue(self, rank, queue, needs):
        issued = self._issued[queue]
        issued[rank] += 1
        turn, lacking = issued[rank], list(needs)

        def is_done():
            while lacking and issued[lacking[-1]] >= turn:
                lacking.pop()
            return not lacking

        is_done.has_failed = lambda: bool(self.endings) and any(r in self.endings and issued[r] < turn for r in lacking)
        return is_done
