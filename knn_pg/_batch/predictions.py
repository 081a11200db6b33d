"""From the neighbours of many queries to what users get: typed keys, labels, values and probabilities."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from knn_pg._batch.batch import Batch
from knn_pg._batch.cache import Cached, Nearest, OwnKeys
from knn_pg._db.steps import Steps
from knn_pg._math import voting
from knn_pg._math.additive import Additive
from knn_pg._math.adjusting import Expected
from knn_pg._math.calibration import VoteFractions
from knn_pg._math.rows import codes_of
from knn_pg._math.voting import Results, VoterBlock, Votes
from knn_pg._recipe.recipe import Column, Recipe
from knn_pg._search.labels import Classes
from knn_pg._store.contents import positions_in, typed
from knn_pg._store.fit import Fit
from knn_pg._store.groups import find_group_columns, read_group_ranks
from knn_pg.errors import ModelChanged

_CHANCES_AT_ONCE = 1 << 21
_calibrations: WeakKeyDictionary[Cached, dict[int, Any]] = WeakKeyDictionary()


class Ballots:
    """The votes on each target. A query that has no voter gets None or NaN."""

    def __init__(self, recipe: Recipe, nearest: Nearest, fit: Fit | None, classes: Classes = ()) -> None:
        """`nearest` is the result of a search for voters. Calibrated probabilities need each target's `classes`."""
        self.recipe, self._nearest, self._fit, self._classes = recipe, nearest, fit, classes
        self._cached_votes: dict[int, Votes] = {}
        self.voters = nearest.get_voters(recipe)
        self.voted = nearest.found.positions[:, 0] >= 0

    @classmethod
    def of(cls, recipe: Recipe, batch: Batch, nearest: Nearest, classes: Classes = ()) -> Steps[Ballots]:
        return cls(recipe, nearest, (yield from batch.fit_for_votes()), classes)

    def get_votes(self, j: int) -> Votes:
        """The votes on target `j`. Classes are positions in `labels(j)`."""
        if j not in self._cached_votes:
            labels, class_weights = self._nearest.targets.labels, self._fit and self._fit.class_weights
            factors = None
            if class_weights and labels[j]:
                factors = np.array([class_weights[j].get(label, 1.0) for label in labels[j]])
            shapes = self._fit.space.shapes if self._fit and self.recipe.adjust and self.voted.any() else None
            codes = codes_of(labels[j]) if shapes and labels else None
            self._cached_votes = {j: Votes(self.voters, partial(_cast_votes, self._nearest, j, shapes, codes, factors))}
        return self._cached_votes[j]

    def predictions(self) -> np.ndarray:
        return side_by_side([self._prediction(j) for j in range(len(self.recipe.targets))])

    def amounts(self, j: int) -> np.ndarray:
        return self.get_votes(j).compute_means()

    def winners(self, j: int) -> np.ndarray:
        """Positions in `labels(j)`."""
        return self.get_votes(j).find_winners(max(len(self.labels(j)), 1))

    def labels(self, j: int) -> list[str]:
        return self._nearest.targets.labels[j]

    def share_of(self, j: int, winners: np.ndarray) -> np.ndarray:
        """The probability of each query's predicted class."""
        return self._calibrate(j, self._compute_fractions(j, winners), [None])[:, 0]

    def chance_of(self, j: int, label: str) -> np.ndarray:
        indices = np.repeat(positions_in(self.labels(j), [label]), len(self.voted))
        return self._calibrate(j, self._compute_fractions(j, indices), [label])[:, 0]

    def probabilities(self, j: int, classes: list[str]) -> np.ndarray:
        if not classes:
            return np.empty((len(self.voted), 0))
        columns = positions_in(classes, [*self.labels(j), None])

        def compute_probabilities(labels: np.ndarray, weights: np.ndarray, _: Any) -> Results:
            if (columns[labels] < 0)[weights > 0].any():
                raise ModelChanged("A class left the table while its probability was being computed. Try again.")
            return (voting.probabilities(np.maximum(columns, 0)[labels], weights, len(classes)),)

        return self._calibrate(j, self.get_votes(j).map(compute_probabilities)[0], classes)

    def _compute_fractions(self, j: int, indices: np.ndarray) -> np.ndarray:
        """Return (queries, 1) fractions of the vote, for one class each. Equal queries must ask for the same one."""

        def compute_fractions(labels: np.ndarray, weights: np.ndarray, queries: Any) -> Results:
            return ((weights * (labels == indices[queries, None])).sum(axis=1) / weights.sum(axis=1),)

        return self.get_votes(j).map(compute_fractions)[0][:, np.newaxis]

    def _calibrate(self, j: int, fractions: np.ndarray, labels: Sequence[str | None]) -> np.ndarray:
        """Return the probabilities for `fractions` of the vote, which has a column for each of `labels`."""
        if not self.recipe.calibration:
            return fractions
        classes, votes = self._classes[j], VoteFractions.from_votes(self.get_votes(j), max(len(self.labels(j)), 1))
        # A label that is not among `classes` counts only for the queries on which it has a vote.
        is_new = positions_in(classes, [*self.labels(j), None])[votes.labels] < 0
        class_counts = len(classes) + np.count_nonzero(is_new & (votes.fractions > 0), axis=1, keepdims=True)
        probabilities = votes.calibrate(fractions, class_counts, self.recipe.calibration)
        return np.where((positions_in(classes, labels) < 0) & (fractions == 0), 0, probabilities)

    def _prediction(self, j: int) -> np.ndarray:
        if self.recipe.task == "regression":
            return self.amounts(j)
        return _picked(self.recipe.targets[j], self.labels(j), np.where(self.voted, self.winners(j), -1))


def _cast_votes(
    nearest: Nearest, j: int, shapes: Additive | None, codes: Any, class_weights: np.ndarray | None, block: VoterBlock
) -> tuple[np.ndarray, np.ndarray]:
    """Return each voter's value or class for target `j`, and its weight. With `shapes`, they are adjusted."""
    column, positions, weights = nearest.targets.values[:, j], block.positions, block.weights
    targets = column[positions] if len(column) else np.zeros(positions.shape, column.dtype)
    if positions.min(initial=0) < 0:
        targets[positions < 0] = 0
    if shapes is not None:
        assert nearest.scores is not None and nearest.asked is not None
        query_scores, weights = nearest.asked[block.queries], weights.copy()
        step = _CHANCES_AT_ONCE // (targets.shape[1] * (query_scores.shape[1] + 1)) + 1
        for rows in (slice(start, start + step) for start in range(0, len(targets), step)):
            voter_scores = nearest.scores[positions[rows]]
            expected = Expected.of(shapes, j, query_scores[rows], voter_scores, codes, targets[rows])
            targets[rows], weights[rows] = expected.adjust(targets[rows], weights[rows])
    return targets, weights if class_weights is None else weights * class_weights[targets]


def side_by_side(columns: list[np.ndarray]) -> np.ndarray:
    if len(columns) == 1:
        return columns[0]
    alike = len({column.dtype for column in columns}) == 1
    return np.column_stack(columns if alike else [column.astype(object) for column in columns])


def distances_and_keys(recipe: Recipe, nearest: Nearest) -> tuple[np.ndarray, np.ndarray]:
    distances, positions = nearest.found
    if (positions[:, -1] < 0).any():
        width = int((positions >= 0).sum(axis=1).max())
        distances, positions = distances[:, :width], positions[:, :width]
    if nearest.parsed_keys is not None:
        return distances, _picked(Column("key", "text", "text"), nearest.parsed_keys(positions), positions)
    return distances, _picked(recipe.key, nearest.keys, positions)


def calibrate_intervals(cached: Cached, k: int) -> Steps[list[Any]]:
    """For each target, from a sample of the rows, each predicted without its own target or those of its group."""
    from knn_pg._tuning.intervals import CALIBRATION_ROWS, calibrate, calibrate_by_folds

    known, recipe, contents = _calibrations.setdefault(cached, {}), cached.fit.recipe, cached.base.contents
    if k not in known and recipe.groups:
        ranks = yield from read_group_ranks(recipe, cached.sql, (yield from find_group_columns(recipe)))
        known[k] = calibrate_by_folds(recipe, contents.examples(recipe, ranks.look_up(contents.keys)), k)
    elif k not in known and recipe.has_shapes:
        known[k] = calibrate_by_folds(recipe, contents.examples(recipe), k)
    elif k not in known:
        voters = np.flatnonzero(contents.usable(recipe) & contents.targets.present())
        sample = contents.take(np.sort(np.random.default_rng(0).permutation(voters)[:CALIBRATION_ROWS]))
        own = OwnKeys(sample.keys, np.ones(len(sample.keys), bool))
        ballots = Ballots(recipe, cached.find_voters(sample.rows, sample.groups, k, own=own), None)
        known[k] = [
            calibrate(*ballots.get_votes(j).summarize(), actual) for j, actual in enumerate(sample.targets.values.T)
        ]
    return list(known[k])


def _picked(column: Column, texts: Any, positions: np.ndarray) -> np.ndarray:
    """In the column's type, with None at position -1."""
    if not len(texts):
        return np.full(positions.shape, None)
    if isinstance(texts, np.ndarray) and (column.is_integer or column.form == "text"):
        picked = texts[positions]
    elif len(texts) < positions.size:
        picked = typed(column, texts)[positions]
    else:
        picked = typed(column, [texts[i] for i in positions.ravel().tolist()]).reshape(positions.shape)
    if positions.min(initial=0) < 0:
        picked = picked.astype(object)
        picked[positions < 0] = None
    return picked
