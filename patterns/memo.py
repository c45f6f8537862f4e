"""Stores the answers of analyses, and forgets those that an edit may have changed."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

#: A function, and the arguments that it is called with.
Question = tuple[Any, ...]

# Python's stack holds this many questions at a time. It bounds no answer: see `_solve`.
_STACK_ROOM = 24


class _Postponed(BaseException):
    """Unwinds the stack, so that a question deep inside it can be answered first."""


class Memo:
    """An analysis is written as a recursive function of a value, and may follow a chain of any length.

    Whatever an answer reads while it is computed is noted: other answers, and the edges of the graph.
    """

    def __init__(self) -> None:
        self._answers: dict[Question, Any] = {}
        self._readers: dict[Hashable, list[Question]] = defaultdict(list)
        self._stack: list[Question] = []
        self._ceiling = 0

    def answer(self, question: Question) -> Any:
        if question not in self._answers:
            if not self._stack:
                self._solve(question)
            elif len(self._stack) < self._ceiling:
                self._compute(question)
            else:
                raise _Postponed(question)
        self.note(question)
        return self._answers[question]

    def note(self, source: Hashable) -> None:
        """The answer being computed, if there is one, depends on `source`."""
        if self._stack:
            self._readers[source].append(self._stack[-1])

    def forget(self, source: Hashable) -> None:
        """Drops the answers that depend on `source`, and those that depend on them."""
        pending = [source]
        while pending:
            for question in self._readers.pop(pending.pop(), ()):
                self._answers.pop(question, None)
                pending.append(question)

    def clear(self) -> None:
        self._answers.clear()
        self._readers.clear()

    def fixed_point(self, start: Any, step: Callable[[Any], Any]) -> Any:
        """Answers the current question where the answer depends on itself, as it does around a loop.

        `step` improves a guess, and meanwhile gets that guess if it asks the question again. It must converge.
        """
        question, guess = self._stack[-1], start
        while True:
            self._answers[question] = guess
            better = self._solve((step, guess))
            self._answers.pop((step, guess))
            if better == guess:
                self.note((step, guess))
                return guess
            self.forget(question)
            guess = better

    def _solve(self, question: Question) -> Any:
        pending, ceiling = [question], self._ceiling
        self._ceiling = max(_STACK_ROOM, len(self._stack) + 1)
        try:
            while pending:
                try:
                    self._compute(pending[-1])
                    pending.pop()
                except _Postponed as postponed:
                    pending += postponed.args
        finally:
            self._ceiling = ceiling
        return self._answers[question]

    def _compute(self, question: Question) -> None:
        function, *arguments = question
        self._stack.append(question)
        try:
            self._answers[question] = function(*arguments)
        finally:
            self._stack.pop()
