"""Ask or tell every rank something, down a tree that goes around ranks that are dead or do not answer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rankcheck._ranks import from_spans, to_spans
from rankcheck.helper.transport import ANSWER, ASK, TELL, Message, Transport
from rankcheck.helper.tree import branches, height

_SECONDS_PER_LEVEL = 0.5
_SECONDS_PER_RANK = 0.01


@dataclass
class Results:
    answers: dict[int, Any] = field(default_factory=dict)
    gone: set[int] = field(default_factory=set)
    silent: set[int] = field(default_factory=set)  # the ranks below these were not asked


@dataclass
class _Open:
    question: Any
    avoid: Collection[int]
    deadline: float
    done: Callable[[Results], None]
    results: Results
    awaited: dict[int, Sequence[int]] = field(default_factory=dict)  # each head, and the ranks below it


def patience(count: int) -> float:
    """Return how long a survey of so many ranks may take."""
    return _SECONDS_PER_LEVEL * height(count) + _SECONDS_PER_RANK * min(count, 1000)


class Surveys:
    def __init__(
        self,
        transport: Transport,
        clock: Callable[[], float],
        answer: Callable[[Any], Any],
        hear: Callable[[Any], None],
    ) -> None:
        self._transport = transport
        self._clock = clock
        self._answer = answer
        self._hear = hear
        self._open: dict[int, _Open] = {}
        self._numbers = itertools.count()

    def ask(self, ranks: Sequence[int], question: Any, avoid: Collection[int], done: Callable[[Results], None]) -> None:
        """Put a question to this rank and the other `ranks`. Those in `avoid` relay for nobody."""
        survey = _Open(question, avoid, self._clock() + patience(len(ranks)), done, Results())
        number = next(self._numbers)
        self._open[number] = survey
        self._delegate(number, survey, ranks)
        survey.results.answers[self._transport.rank] = self._answer(question)
        self._finish_if_complete(number)

    def tell(self, ranks: Sequence[int], news: Any, avoid: Collection[int]) -> None:
        """Pass news to the other `ranks`, and then hear it here."""
        for head, below in self._heads(ranks, avoid):
            self._transport.send((head,), (TELL, news, to_spans(below), _among(avoid, below)))
        self._hear(news)

    def on_ask(self, peer: int, message: Message) -> None:
        _, number, question, below, avoid = message

        def reply(results: Results) -> None:
            answer = (ANSWER, number, results.answers, list(results.gone), list(results.silent))
            self._transport.send((peer,), answer)

        self.ask(from_spans(below), question, frozenset(avoid), reply)

    def on_answer(self, peer: int, message: Message) -> None:
        _, number, answers, gone, silent = message
        survey = self._open.get(number)
        if survey and survey.awaited.pop(peer, None) is not None:
            survey.results.answers.update(answers)
            survey.results.gone.update(gone)
            survey.results.silent.update(silent)
            self._finish_if_complete(number)

    def on_tell(self, peer: int, message: Message) -> None:
        _, news, below, avoid = message
        self.tell(from_spans(below), news, frozenset(avoid))

    def on_gone(self, peer: int) -> None:
        for number, survey in list(self._open.items()):
            if (below := survey.awaited.pop(peer, None)) is not None:
                survey.results.gone.add(peer)
                self._delegate(number, survey, below)
                self._finish_if_complete(number)

    def tick(self, now: float) -> None:
        for number in [number for number, survey in self._open.items() if now > survey.deadline]:
            survey = self._open.pop(number)
            survey.results.silent.update(survey.awaited)
            survey.done(survey.results)

    def _delegate(self, number: int, survey: _Open, ranks: Sequence[int]) -> None:
        for head, below in self._heads(ranks, survey.avoid):
            if head in self._transport.gone:
                survey.results.gone.add(head)
            else:
                survey.awaited[head] = below
                ask = (ASK, number, survey.question, to_spans(below), _among(survey.avoid, below))
                self._transport.send((head,), ask)

    def _heads(self, ranks: Sequence[int], avoid: Collection[int]) -> Iterator[tuple[int, Sequence[int]]]:
        for branch in branches(ranks):
            for index, head in enumerate(branch):
                if head not in avoid and head not in self._transport.gone:
                    yield head, branch[index + 1 :]
                    break
                yield head, ()

    def _finish_if_complete(self, number: int) -> None:
        if number in self._open and not self._open[number].awaited:
            survey = self._open.pop(number)
            survey.done(survey.results)


def _among(avoid: Collection[int], ranks: Sequence[int]) -> list[int]:
    return [rank for rank in ranks if rank in avoid] if avoid else []
