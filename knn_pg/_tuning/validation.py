"""Cross-validation: one search for each fold, scored for every k and every way to vote."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from knn_pg._engine.groups import GroupedIndex
from knn_pg._engine.ties import Segment, find_ties
from knn_pg._math.additive import Additive
from knn_pg._math.calibration import VoteFractions
from knn_pg._math.examples import Examples
from knn_pg._math.found import Found
from knn_pg._math.learning import MOST_CLASSES, learn
from knn_pg._math.scaling import Space
from knn_pg._math.ties import KeyHasher, RowSorter, find_tied_queries
from knn_pg._math.voting import Results, balanced_weights, pick_winners
from knn_pg._recipe.recipe import CalibrationParameters, Recipe
from knn_pg._tuning.blocks import Block, ClassWeigher, Pool, TargetBlock
from knn_pg._tuning.blocks import Voting as Voting
from knn_pg._tuning.folds import Fold, Plan
from knn_pg._tuning.scorecards import ClassScorecard, Detail, Scorecard, ValueScorecard
from knn_pg._tuning.scores import Score, mean_of_known, rarer_class

NEIGHBOURS_AT_ONCE = 1 << 22

# [voting][target][run of ks]. Where a vote does not depend on k, one scorecard serves them all.
Scorecards = list[list[list[Scorecard]]]


@dataclass
class Validation:
    examples: Examples
    plan: Plan
    ks: Sequence[int]  # Ascending.
    votings: Sequence[Voting]
    detail: Detail = Detail.WINNERS
    advance: Callable[[float], None] = lambda queries: None
    learn: Callable[[Recipe, Examples], Recipe] = lambda recipe, train: recipe
    calibration: CalibrationParameters | None = None  # If given, probabilities are scored after calibration.
    lonely: int = 0  # Queries that had no neighbour in the last run.
    _shapes: dict[int, Additive] = field(default_factory=dict)  # By fold. No scaling or metric changes them.

    def blocks(self, recipe: Recipe) -> Iterator[Block]:
        return (block for fold in self.plan.folds for block in self._search(recipe, fold))

    def scorecards(self, recipe: Recipe) -> Iterator[Scorecards]:
        """For each fold or, if they are pooled, once for all."""
        self.lonely = 0
        if self.plan.pooled:
            yield self._score(recipe, self.examples.targets, _joined(self.blocks(recipe), self._block_size))
        else:
            for fold in self.plan.folds:
                yield self._score(recipe, self.examples.targets[fold.train], self._search(recipe, fold))

    def scores(self, recipe: Recipe, score: Score) -> np.ndarray:
        """(folds, votings, ks), averaged over the targets."""

        def over_ks(cards: list[Scorecard]) -> np.ndarray:
            return np.concatenate([score.of(card) for card in cards])

        return np.array(
            [
                [mean_of_known(np.array(list(map(over_ks, targets)))) for targets in cards]
                for cards in self.scorecards(recipe)
            ]
        )

    def notes(self) -> list[str]:
        notes = list(self.plan.notes)
        if self.lonely:
            notes.append(f"{self.lonely:,} rows had no neighbour in their group, and got the baseline's answer.")
        most = self.plan.queries if self.plan.pooled else max(len(fold.test) for fold in self.plan.folds)
        if self.detail is Detail.RANKS and most > self._block_size:
            notes.append(
                f"AUC and average precision compare rows within blocks of up to {self._block_size:,}, to bound memory."
            )
        return notes

    @property
    def _adjusts(self) -> bool:
        return any(voting.adjust for voting in self.votings)

    @property
    def _block_size(self) -> int:
        chances = sum(min(len(each), MOST_CLASSES) for each in self.examples.classes) * self._adjusts
        class_counts = map(len, self.examples.classes) if self.calibration else ()  # Then every class has a column.
        return max(1, NEIGHBOURS_AT_ONCE // max([self.ks[-1] * (1 + chances // 4), *class_counts]))

    def _search(self, recipe: Recipe, fold: Fold) -> Iterator[Block]:
        train, one_out = self.examples.take(fold.train), self.plan.one_out
        if (recipe.learned_scaling or self._adjusts) and id(fold) not in self._shapes:
            self._shapes[id(fold)] = learn(recipe, train)
        shapes = self._shapes.get(id(fold))
        space = Space.fit(self.learn(recipe, train), train.rows, shapes)
        voters = self.examples if one_out else train
        index = GroupedIndex(space, space.prepare(voters.rows), voters.groups)
        pool = Pool(voters, shapes if self._adjusts else None, self._get_row_sorter(None if one_out else fold.train))
        k, parts = self.ks[-1], -(-len(fold.test) // self._block_size)
        # Tied rows that have no vote at the largest k may have one at a smaller k.
        weightings = [voting.weights for voting in self.votings] if len(self.ks) == 1 else []
        for part in range(parts):
            positions = fold.test[part::parts]  # Interleaved, so that each block is like the whole.
            queries = self.examples.take(positions)
            prepared = space.prepare(queries.rows)
            found = index.search(prepared, k + 1 + one_out, queries.groups)
            found = found.without(positions) if one_out else found
            found = Found(*map(np.asfortranarray, found))  # Running votes read one rank at a time.
            query_scores = pool.shapes.scores(queries.rows) if pool.shapes else np.empty((len(positions), 0))
            # Class weights may leave out the query's own class.
            vote_inputs = np.hstack([query_scores, queries.targets]) if one_out and voters.classes else query_scores
            ties = find_ties(
                found.first(k),
                find_tied_queries(found, k, weightings),
                [Segment(index, voters.rows, prepared)],
                queries.groups,
                pool.sort_rows,
                positions if one_out else None,
                vote_inputs,
                excludes_by_inputs=one_out and bool(voters.classes),
            )
            yield Block(positions, found, ties, pool, query_scores)
            self.advance(len(positions))

    @cached_property
    def _hasher(self) -> KeyHasher:
        return KeyHasher(np.arange(self.examples.rows.size) if self.examples.keys is None else self.examples.keys)

    def _get_row_sorter(self, selection: np.ndarray | None) -> RowSorter:
        """For positions among the examples that `selection` picks, by default all."""
        hasher = self._hasher
        if selection is None:
            return hasher.sort_rows
        selected = np.flatnonzero(selection) if selection.dtype == bool else selection
        return lambda positions: hasher.sort_rows(selected[positions])

    def _score(self, recipe: Recipe, known: np.ndarray, blocks: Iterable[Block]) -> Scorecards:
        """`known` are the targets that a baseline and class weights may go by."""
        columns = [np.ascontiguousarray(column) for column in known.T]
        runs = [[[k] for k in self.ks] if voting.depends_on_k else [self.ks] for voting in self.votings]
        cards = [[self._new_scorecards(t, column, own) for t, column in enumerate(columns)] for own in runs]
        for block in blocks:
            self.lonely += int(np.count_nonzero(block.found.positions[:, 0] < 0))
            for t, column in enumerate(columns):
                actual = self.examples.targets[block.positions, t]
                target = block.select_target(t, self.get_class_weigher(recipe, t, column, actual))
                for voting, own in zip(self.votings, cards, strict=True):
                    for card in own[t]:
                        if self.calibration and isinstance(card, ClassScorecard):
                            outcomes = _iter_calibrated_outcomes(target, voting, card, self.calibration)
                        else:
                            outcomes = target.iter_outcomes(voting, card.ks, self.detail >= Detail.CHANCES, card.guess)
                        card.add(actual, outcomes)
        return cards

    def _new_scorecards(self, target: int, known: np.ndarray, runs: Sequence[Sequence[int]]) -> list[Scorecard]:
        if not self.examples.classes:
            mean = known.mean()
            return [ValueScorecard(ks, mean) for ks in runs]
        frequencies = np.bincount(known, minlength=len(self.examples.classes[target])) / len(known)
        positive = rarer_class(self.examples, target)
        return [ClassScorecard(ks, frequencies, positive, self.detail) for ks in runs]

    def get_class_weigher(
        self, recipe: Recipe, target: int, known: np.ndarray, actual: np.ndarray
    ) -> ClassWeigher | None:
        if recipe.class_weight is None:
            return None
        classes = self.examples.classes[target].tolist()
        counts = np.bincount(known, minlength=len(classes))
        if isinstance(recipe.class_weight, Mapping):
            weights = np.array([recipe.class_weight.get(label, 1.0) for label in classes], float)
        elif self.plan.pooled:  # Each query is left out of the count of its own class.
            return lambda labels, queries: 1 / np.maximum(counts[labels] - (labels == actual[queries, None]), 1)
        else:
            weights = balanced_weights(counts)
        return lambda labels, queries: weights[labels]


def _iter_calibrated_outcomes(
    target: TargetBlock, voting: Voting, card: ClassScorecard, calibration: CalibrationParameters
) -> Iterator[Results]:
    """As `TargetBlock.iter_outcomes`, with probabilities as totals. A query without voters gets the baseline's."""
    has_voters = target.block.found.positions[:, 0] >= 0
    labels = np.broadcast_to(np.arange(card.classes), (len(has_voters), card.classes))
    for k in card.ks:
        votes = VoteFractions.from_votes(target.get_votes(voting, k), card.classes)
        probabilities = votes.calibrate(votes.to_dense(card.classes), card.classes, calibration)
        probabilities[~has_voters] = card.frequencies
        yield pick_winners(labels, probabilities), labels, probabilities


def _joined(blocks: Iterable[Block], max_size: int) -> Iterator[Block]:
    """Join small blocks that have the same voters, since AUC compares queries within a block."""
    pending: list[Block] = []
    size = 0
    for block in blocks:
        # Each fold has its own shapes, which may be of other classes.
        is_compatible = pending and block.pool.examples is pending[0].pool.examples and not block.pool.shapes
        if pending and (not is_compatible or size + len(block.positions) > max_size):
            yield Block.concatenate(pending)
            pending, size = [], 0
        pending.append(block)
        size += len(block.positions)
    if pending:
        yield Block.concatenate(pending)
