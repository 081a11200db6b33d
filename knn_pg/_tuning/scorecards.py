"""A scorecard counts one fold's right and wrong answers, for every k at once. Every score is worked out from one.

`add` takes the outcome of the vote for each k: `(means,)` for values, and for classes `(winners,)` or, from
`Detail.CHANCES` on, `(winners, labels, totals)`. The last two are (queries, any), as `tally_compactly` returns them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from enum import IntEnum

import numpy as np

from knn_pg._math.voting import Results

_EPSILON = np.finfo(float).eps


class Detail(IntEnum):
    """How much a score needs to know of a vote on classes. Each costs more than the one before."""

    WINNERS = 0
    CHANCES = 1
    RANKS = 2


class Scorecard(ABC):
    def __init__(self, ks: Sequence[int], guess: float) -> None:
        self.ks = ks  # Ascending.
        self.guess = guess  # What the baseline answers.
        self._actual: list[np.ndarray] = []

    @property
    def actual(self) -> np.ndarray:
        return np.concatenate(self._actual)

    def add(self, actual: np.ndarray, outcomes: Iterable[Results]) -> None:
        self._actual.append(actual)
        self._count(actual, outcomes)

    @abstractmethod
    def baseline(self) -> Scorecard:
        """The record of answering the guess to every query."""

    @abstractmethod
    def _count(self, actual: np.ndarray, outcomes: Iterable[Results]) -> None: ...


class ValueScorecard(Scorecard):
    """Sums of errors, each an array over k."""

    def __init__(self, ks: Sequence[int], guess: float) -> None:
        super().__init__(ks, guess)
        self.absolute, self.squared, self.relative = np.zeros((3, len(ks)))

    def baseline(self) -> ValueScorecard:
        card, actual = ValueScorecard([1], self.guess), self.actual
        card.add(actual, [(np.full(len(actual), self.guess),)])
        return card

    def _count(self, actual: np.ndarray, outcomes: Iterable[Results]) -> None:
        inverse = 1 / np.maximum(np.abs(actual), _EPSILON)
        for i, (means,) in enumerate(outcomes):
            errors = np.abs(means - actual)
            self.absolute[i] += errors.sum()
            self.squared[i] += np.einsum("i,i", errors, errors)
            self.relative[i] += np.einsum("i,i", errors, inverse)


class ClassScorecard(Scorecard):
    """Counts, each a (k, classes) array, and sums of errors. Of two classes, scores are about the `positive` one."""

    def __init__(self, ks: Sequence[int], frequencies: np.ndarray, positive: int | None, detail: Detail) -> None:
        """`frequencies` has each class's fraction of the training rows."""
        super().__init__(ks, int(frequencies.argmax()))
        self.frequencies, self.positive, self.detail = frequencies, positive, detail
        self.classes = classes = len(frequencies)
        self.hits, self.predicted, self.ordered, self.precisions = np.zeros((4, len(ks), classes))
        self.squared, self.surprise = np.zeros((2, len(ks)))
        self.support, self.pairs = np.zeros((2, classes))
        self.predictions: list[np.ndarray] = []  # At the largest k.

    def baseline(self) -> ClassScorecard:
        card, actual = ClassScorecard([1], self.frequencies, self.positive, self.detail), self.actual
        winners = np.full(len(actual), int(self.guess))
        card.add(actual, [(winners, winners[:, None], np.ones((len(actual), 1)))])
        # Its probabilities are the class frequencies, which rank no query above another either.
        true_probabilities = self.frequencies[actual]
        card.squared[0] = np.sum(self.frequencies @ self.frequencies - 2 * true_probabilities + 1)
        card.surprise[0] = -np.log(true_probabilities.clip(_EPSILON, 1 - _EPSILON)).sum()
        return card

    def _count(self, actual: np.ndarray, outcomes: Iterable[Results]) -> None:
        support = np.bincount(actual, minlength=self.classes)
        self.support += support
        self.pairs += support * (len(actual) - support)
        for i, (winners, *tally) in enumerate(outcomes):
            self.predicted[i] += np.bincount(winners, minlength=self.classes)
            self.hits[i] += np.bincount(actual, winners == actual, self.classes)
            if self.detail >= Detail.CHANCES:
                labels, totals = tally
                self._count_chances(i, totals, labels, actual, support)
        self.predictions.append(winners)

    def _count_chances(
        self, i: int, votes: np.ndarray, labels: np.ndarray, actual: np.ndarray, support: np.ndarray
    ) -> None:
        chances = votes / np.einsum("ij->i", votes)[:, None]
        own = np.einsum("ij,ij->i", chances, labels == actual[:, None])
        self.squared[i] += np.einsum("ij,ij", chances, chances) - 2 * own.sum() + len(own)
        self.surprise[i] -= np.log(own.clip(_EPSILON, 1 - _EPSILON)).sum()
        if self.detail >= Detail.RANKS:
            ordered, precisions = _ranked(chances, labels, actual, support)
            self.ordered[i] += ordered
            self.precisions[i] += precisions


def _ranked(
    chances: np.ndarray, labels: np.ndarray, actual: np.ndarray, support: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each class, the (member, other) pairs in which the member is thought likelier, a tie being half;
    and the sum over its members of the precision among all that are thought at least as likely."""
    classes, voted = len(support), chances > 0
    chance = chances[voted]
    label, member = labels[voted], (labels == actual[:, None])[voted]
    order = np.lexsort((chance, label))
    chance, label, member = chance[order], label[order], member[order]
    # Chances that differ only by the rounding of their sums are tied.
    starts = (np.diff(label, prepend=-1) != 0) | (np.diff(chance, prepend=0) > 1e-13 * chance)
    tie = np.cumsum(starts) - 1
    middle = (np.flatnonzero(starts) + (np.bincount(tie) + 1) / 2)[tie]
    # A class has chance 0 wherever it got no vote, and those queries rank lowest.
    nonzero = np.bincount(label, minlength=classes)
    rank = middle + (len(actual) - np.cumsum(nonzero))[label]
    found = np.bincount(label, member, classes)
    missed = support - found
    ranks = np.bincount(label, rank * member, classes) + missed * (len(actual) - nonzero + 1) / 2
    first = np.flatnonzero(starts)[tie]
    precision = (np.cumsum(found)[label] - (np.cumsum(member) - member)[first]) / (np.cumsum(nonzero)[label] - first)
    precisions = np.bincount(label, precision * member, classes) + missed * support / len(actual)
    return ranks - support * (support + 1) / 2, precisions
