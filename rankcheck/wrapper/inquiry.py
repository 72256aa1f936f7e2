"""What the rank that leads a survey does: gather the evidence, examine it, and act on what stands."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from rankcheck._ranks import name_ranks
from rankcheck._records import pack, unpack
from rankcheck.diagnosis.evidence import Evidence, Finding
from rankcheck.diagnosis.examine import FAULTS, WARNINGS, examine
from rankcheck.diagnosis.explain import explain
from rankcheck.diagnosis.records import RankState
from rankcheck.helper.meeting import stable_hash
from rankcheck.helper.survey import Results, Surveys
from rankcheck.wrapper.host import Host
from rankcheck.wrapper.ledger import Ledger
from rankcheck.wrapper.roster import Roster
from rankcheck.wrapper.verdicts import Verdicts, remember

MOST_DETAILED = 64
_MOST_OF_A_KIND = 8
_MOST_REMEMBERED = 4096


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
            self._next = Question(tuple(self._roster.ranks[:MOST_DETAILED]))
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
        return Evidence(states, self._ledger.settings, self._roster.cards, set(results.gone), self._roster.job)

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
            if finding.kind not in (*FAULTS, *WARNINGS):
                if now >= ripe:
                    self._order(finding)
                else:
                    self._due = min(self._due, ripe)
            elif now >= ripe and key in before and self._has_detail(finding, question):
                self._announce(finding, evidence)
                if finding.kind in FAULTS:
                    break
            elif wants_detail is None or ripe < wants_detail[0]:
                wants_detail = ripe, finding
        else:
            if wants_detail:
                ripe, finding = wants_detail
                self._due = min(self._due, ripe)
                self._next = Question(self._sample(finding), finding.kind in FAULTS)
            self.tick(now)

    @staticmethod
    def _has_detail(finding: Finding, question: Question) -> bool:
        return finding.calls[0].rank in question.detailed and question.with_locals >= (finding.kind in FAULTS)

    def _sample(self, finding: Finding) -> tuple[int, ...]:
        """Choose the ranks whose detail a report needs: all of a small job, a few of each kind of a large one."""
        if len(self._roster.ranks) <= MOST_DETAILED:
            return tuple(self._roster.ranks)
        chosen = [finding.calls[0].rank, *finding.suspects[:_MOST_OF_A_KIND], *finding.cycle[:_MOST_OF_A_KIND]]
        kinds = Counter[tuple[int, bytes]]()
        further = []
        for rank, call in finding.calls:
            kinds[call.site, call.body] += 1
            if kinds[call.site, call.body] == 1:
                chosen.append(rank)
            elif kinds[call.site, call.body] <= _MOST_OF_A_KIND:
                further.append(rank)
        return tuple(dict.fromkeys(chosen + further))[:MOST_DETAILED]

    def _is_said(self, finding: Finding) -> bool:
        if finding.kind not in WARNINGS or _topic(finding) not in self._said:
            return False
        if finding.kind == "let_go":
            self._order(finding)
        return True

    def _announce(self, finding: Finding, evidence: Evidence) -> None:
        if finding.kind in FAULTS:
            verdict = self._verdicts.reach(finding, evidence)
            self._tell("verdict", pack(verdict))
            return
        self._host.warn(explain(evidence, finding))
        self._tell("said", _topic(finding))
        if finding.kind == "let_go":
            self._order(finding)

    def _order(self, finding: Finding) -> None:
        rank, call = finding.calls[0]
        if finding.kind == "unheard":
            reason = f"the helper's messages are not getting through to or from {name_ranks(finding.suspects)}"
            self._tell("stand_down", reason)
        elif finding.kind == "unwrapped":
            self._tell("unwrap", call.group)
        else:
            only = rank if call.is_transfer else None
            self._tell("settle" if finding.kind == "settle" else "release", call.channel, call.sequence, only)

    def _tell(self, *order: Any) -> None:
        # Ranks that have left are told too: one that lingers is waiting for the verdict.
        self._surveys.tell(self._roster.others(), order, self._roster.leaves() | self._ledger.farewells.keys())

    def note_said(self, topic: int) -> None:
        remember(self._said, topic, None, _MOST_REMEMBERED)


def _topic(finding: Finding) -> int:
    """Warnings about the program's text are given once for each site; those about a wait, once for each wait."""
    if finding.kind == "let_go":
        return stable_hash(finding.kind, finding.calls[0].call.site)
    if finding.kind == "opposite_order":
        return stable_hash(finding.kind, sorted(call.site for _, call in finding.calls[:2]))
    return stable_hash(finding.kind, finding.key)
