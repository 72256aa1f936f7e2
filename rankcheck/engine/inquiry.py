"""What the rank that leads a survey does: gather the evidence, examine it, and act on what stands."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from rankcheck._ranks import name_ranks
from rankcheck._records import pack, unpack
from rankcheck.diagnosis import Evidence, examine, explain_finding
from rankcheck.engine.host import Host
from rankcheck.engine.ledger import Ledger
from rankcheck.engine.roster import Roster
from rankcheck.engine.verdicts import Verdicts, remember
from rankcheck.helper import Results, Surveys
from rankcheck.model import CommandKind, Finding, RankState, WarningKind, stable_hash

MAX_DETAILED = 64
_MAX_OF_A_KIND = 8
_MAX_REMEMBERED = 4096


class Question(NamedTuple):
    detailed: tuple[int, ...] = ()  # the ranks that answer in detail
    with_locals: bool = False
    farewells: tuple[int, ...] = ()  # whoever holds one of these ranks' last states passes it on


def rest_between_surveys(size: int) -> float:
    return max(0.2, size / 500)


class Inquiry:
    def __init__(self, ledger: Ledger, roster: Roster, surveys: Surveys, verdicts: Verdicts, host: Host) -> None:
        self._said: dict[int, None] = {}  # the warnings that some rank has given
        self._ledger = ledger
        self._roster = roster
        self._surveys = surveys
        self._verdicts = verdicts
        self._host = host
        self._due = math.inf
        self._rested = 0.0
        self._running = False
        self._next = Question()
        self._first_seen: dict[Hashable, float] = {}
        self._gone: set[int] = set()

    def request(self, urgent: bool, detailed: bool = False) -> None:
        self._due = min(self._due, 0.0 if urgent else self._rested)
        if detailed and not self._next.detailed:
            self._next = Question(tuple(self._roster.ranks[:MAX_DETAILED]))
        self.tick(self._ledger.clock())

    def tick(self, now: float) -> None:
        if now >= self._due and not self._running:
            question, self._next, self._due, self._running = self._next, Question(), math.inf, True
            self.look(question, lambda evidence: self._conclude(question, evidence))

    def look(self, question: Question, done: Callable[[Evidence], None]) -> None:
        """Survey every rank."""
        farewells = self._ledger.farewells
        unexplained = tuple(sorted(self._gone - farewells.keys())[:1024])
        others = [rank for rank in self._roster.others() if rank not in farewells]
        asked = question._replace(farewells=unexplained)
        self._surveys.ask(others, asked, self._roster.leaves(), lambda results: done(self._evidence(results)))

    def _evidence(self, results: Results) -> Evidence:
        farewells = self._ledger.farewells
        for _, passed_on in results.answers.values():
            farewells.update(passed_on)
        packed = farewells | {rank: state for rank, (state, _) in results.answers.items()}
        self._gone |= results.gone
        relays_failed = any(rank not in self._roster.unresponsive for rank in results.silent)
        self._roster.unresponsive = (self._roster.unresponsive | results.silent) - results.answers.keys()
        if relays_failed and len(packed) + len(results.gone) + len(results.silent) < len(self._roster.ranks):
            self._due = 0.0  # go around them at once
        states = {rank: unpack(RankState, state) for rank, state in packed.items()}
        return Evidence(states, self._ledger.settings, self._roster.peers, set(results.gone), self._roster.job)

    def _conclude(self, question: Question, evidence: Evidence) -> None:
        now = self._ledger.clock()
        self._running = False
        self._rested = now + rest_between_surveys(len(self._roster.ranks))
        findings = [finding for finding in examine(evidence) if not self._is_said(finding)]
        before, self._first_seen = self._first_seen, {}
        wants_detail = None
        for finding in findings:
            key = (finding.kind, finding.key)
            ripe = self._first_seen.setdefault(key, before.get(key, now)) + finding.patience
            if isinstance(finding.kind, CommandKind):
                if now >= ripe:
                    self._order(finding)
                else:
                    self._due = min(self._due, ripe)
            elif now >= ripe and key in before and self._has_detail(finding, question):
                self._announce(finding, evidence)
                if finding.is_fault:
                    break
            elif wants_detail is None or ripe < wants_detail[0]:
                wants_detail = ripe, finding
        else:
            if wants_detail:
                ripe, finding = wants_detail
                self._due = min(self._due, ripe)
                self._next = Question(self._sample(finding), finding.is_fault)
            self.tick(now)

    @staticmethod
    def _has_detail(finding: Finding, question: Question) -> bool:
        return finding.calls[0].rank in question.detailed and question.with_locals >= (finding.is_fault)

    def _sample(self, finding: Finding) -> tuple[int, ...]:
        """Choose the ranks whose detail a report needs: all of a small job, a few of each kind of a large one."""
        if len(self._roster.ranks) <= MAX_DETAILED:
            return tuple(self._roster.ranks)
        chosen = [finding.calls[0].rank, *finding.suspects[:_MAX_OF_A_KIND], *finding.cycle[:_MAX_OF_A_KIND]]
        kinds = Counter[tuple[int, bytes]]()
        further = []
        for rank, call in finding.calls:
            kinds[call.site, call.body] += 1
            if kinds[call.site, call.body] == 1:
                chosen.append(rank)
            elif kinds[call.site, call.body] <= _MAX_OF_A_KIND:
                further.append(rank)
        return tuple(dict.fromkeys(chosen + further))[:MAX_DETAILED]

    def _is_said(self, finding: Finding) -> bool:
        if not isinstance(finding.kind, WarningKind) or _topic(finding) not in self._said:
            return False
        if finding.kind is WarningKind.EARLY_RETURN:
            self._order(finding)
        return True

    def _announce(self, finding: Finding, evidence: Evidence) -> None:
        if finding.is_fault:
            verdict = self._verdicts.reach(finding, evidence)
            self._tell("verdict", pack(verdict))
            return
        self._host.warn(explain_finding(evidence, finding))
        self._tell("said", _topic(finding))
        if finding.kind is WarningKind.EARLY_RETURN:
            self._order(finding)

    def _order(self, finding: Finding) -> None:
        rank, call = finding.calls[0]
        if finding.kind is CommandKind.STAND_DOWN:
            reason = f"the helper's messages are not getting through to or from {name_ranks(finding.suspects)}"
            self._tell("stand_down", reason)
        elif finding.kind is CommandKind.UNWRAP:
            self._tell("unwrap", call.group)
        else:
            only = rank if call.is_transfer else None
            self._tell("settle" if finding.kind is CommandKind.SETTLE else "release", call.channel, call.sequence, only)

    def _tell(self, *order: Any) -> None:
        # Ranks that have left are told too: one that lingers is waiting for the verdict.
        self._surveys.tell(self._roster.others(), order, self._roster.leaves() | self._ledger.farewells.keys())

    def note_said(self, topic: int) -> None:
        remember(self._said, topic, None, _MAX_REMEMBERED)


def _topic(finding: Finding) -> int:
    """Warnings about the program's text are given once for each site; those about a wait, once for each wait."""
    if finding.kind is WarningKind.EARLY_RETURN:
        return stable_hash(finding.kind, finding.calls[0].call.site)
    if finding.kind is WarningKind.OPPOSITE_ORDER:
        return stable_hash(finding.kind, sorted(call.site for _, call in finding.calls[:2]))
    return stable_hash(finding.kind, finding.key)
