"""A block of held-out rows with their neighbors, and the outcome of their vote for any k up to the largest."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from knn_pg._math.additive import Additive
from knn_pg._math.adjusting import Expected
from knn_pg._math.examples import Examples
from knn_pg._math.found import Found
from knn_pg._math.ties import MAX_TIED_VOTERS, RowSorter, Ties, find_tied_queries
from knn_pg._math.voting import (
    Results,
    VoterBlock,
    Voters,
    Votes,
    overwrite_rows,
    pick_winners,
    tally_compactly,
    vote_weights,
)
from knn_pg._recipe.recipe import Recipe
from knn_pg._recipe.weightings import WEIGHTS
from knn_pg._tuning import running_votes
from knn_pg._tuning.running_votes import Entries

# Takes the voters' classes and the indices of their queries, and returns a factor for each vote.
ClassWeigher = Callable[[np.ndarray, slice | np.ndarray], np.ndarray]


class Voting(NamedTuple):
    weights: str
    adjust: bool = False

    @classmethod
    def of(cls, recipe: Recipe) -> Voting:
        return cls(recipe.weights, recipe.adjust)

    @property
    def depends_on_k(self) -> bool:
        return self.adjust or WEIGHTS[self.weights].beyond > 0


@dataclass(frozen=True, eq=False)
class Pool:
    """The rows that may vote in a fold."""

    examples: Examples
    shapes: Additive | None  # Only if some voting adjusts.
    sort_rows: RowSorter

    @cached_property
    def scores(self) -> np.ndarray:
        assert self.shapes is not None
        return self.shapes.scores(self.examples.rows)


@dataclass(frozen=True, eq=False)
class Block:
    positions: np.ndarray  # Of the queries, among all the examples.
    found: Found  # One more than the largest k. Its positions point into the pool.
    ties: Ties | None  # Of the rows that tie with the neighbor at the largest k.
    pool: Pool
    query_scores: np.ndarray

    @classmethod
    def concatenate(cls, blocks: Sequence[Block]) -> Block:
        """Join blocks whose pools have the same examples."""
        if len(blocks) == 1:
            return blocks[0]
        offsets = np.cumsum([0, *(len(block.positions) for block in blocks)]).tolist()
        ties = [(offset, block.ties) for offset, block in zip(offsets, blocks, strict=False) if block.ties is not None]
        return cls(
            np.concatenate([block.positions for block in blocks]),
            Found(*map(np.concatenate, zip(*(block.found for block in blocks), strict=True))),
            Ties.concatenate(ties) if ties else None,
            blocks[0].pool,
            np.concatenate([block.query_scores for block in blocks]),
        )

    @property
    def max_k(self) -> int:
        return self.found.positions.shape[1] - 1

    def get_voters(self, weighting: str, k: int) -> Voters:
        ties, queries = [] if self.ties is None else [self.ties], find_tied_queries(self.found, k, [weighting])
        # The other ties extend beyond `found`.
        is_inside = self.found.distances[queries, -1] > self.found.distances[queries, k]
        if len(queries := queries[is_inside | (self.found.positions[queries, -1] < 0)]):
            ties.append(Ties.from_neighbors(self.found, k, queries, self.pool.sort_rows))
        return Voters(self.found.first(k + WEIGHTS[weighting].beyond), weighting, ties)

    def select_target(self, target: int, weigh_classes: ClassWeigher | None = None) -> TargetBlock:
        return TargetBlock(self, target, weigh_classes)

    def ballots(self, voting: Voting, k: int, target: int) -> tuple[np.ndarray, np.ndarray]:
        """For a regression, as `Votes.summarize`."""
        return self.select_target(target).get_votes(voting, k).summarize()


@dataclass(frozen=True, eq=False)
class TargetBlock:
    """The votes of a block on one target."""

    block: Block
    target: int
    weigh_classes: ClassWeigher | None

    def get_votes(self, voting: Voting, k: int) -> Votes:
        return Votes(self.block.get_voters(voting.weights, k), partial(self._cast_votes, voting.adjust))

    def iter_outcomes(self, voting: Voting, ks: Sequence[int], with_totals: bool, guess: float) -> Iterator[Results]:
        """Yield what a scorecard takes for each of `ks`. A query without neighbors is answered with `guess`."""
        outcomes: Iterator[Results]
        if len(ks) == 1 or voting.depends_on_k or self._has_sampled_run:
            outcomes = (self.get_votes(voting, k).map(partial(self._decide, with_totals)) for k in ks)
        else:
            outcomes = self._iter_running_outcomes(voting.weights, ks, with_totals)
        if not len(unanswered := np.flatnonzero(self.block.found.positions[:, 0] < 0)):
            return outcomes
        guesses = np.full((len(unanswered), 1), guess, self._column.dtype)
        fallback = self._decide(with_totals, guesses, np.ones(guesses.shape), unanswered)
        return (overwrite_rows(tuple(map(np.array, outcome)), unanswered, fallback) for outcome in outcomes)

    @cached_property
    def _class_count(self) -> int:
        classes = self.block.pool.examples.classes
        return len(classes[self.target]) if classes else 0

    @cached_property
    def _column(self) -> np.ndarray:
        return np.ascontiguousarray(self.block.pool.examples.targets[:, self.target])

    @cached_property
    def _targets(self) -> np.ndarray:
        """Of all the neighbors, in the memory order of `found`."""
        return np.asarray(self._column[self.block.found.positions[:, :-1].T].T)

    @cached_property
    def _expected(self) -> Expected:
        return self._compute_expected(slice(None), self.block.found.positions[:, :-1], self._targets)

    @cached_property
    def _class_weights(self) -> np.ndarray | None:
        return self.weigh_classes(self._targets, slice(None)) if self.weigh_classes else None

    @cached_property
    def _has_sampled_run(self) -> bool:
        """Whether so many of the neighbors tie that only a sample of them may vote, which running sums ignore."""
        distances, positions = self.block.found
        is_equal = distances[:, MAX_TIED_VOTERS:] == distances[:, :-MAX_TIED_VOTERS]
        return bool((is_equal & (positions[:, MAX_TIED_VOTERS:] >= 0)).any())

    def _compute_expected(self, queries: slice | np.ndarray, positions: np.ndarray, targets: np.ndarray) -> Expected:
        pool, query_scores = self.block.pool, self.block.query_scores[queries]
        assert pool.shapes is not None
        codes = pool.examples.codes and pool.examples.codes[self.target]
        return Expected.of(pool.shapes, self.target, query_scores, pool.scores[positions], codes, targets)

    def _cast_votes(self, adjust: bool, voters: VoterBlock) -> tuple[np.ndarray, np.ndarray]:
        queries, positions, weights = voters
        if isinstance(queries, slice):  # The first k, for which every k shares the lookups.
            targets, expected = self._targets[:, : positions.shape[1]], self._expected if adjust else None
            factors = None if self._class_weights is None else self._class_weights[:, : positions.shape[1]]
        else:
            targets = self._column[positions]
            expected = self._compute_expected(queries, positions, targets) if adjust else None
            factors = self.weigh_classes(targets, queries) if self.weigh_classes else None
        if expected is not None:
            targets, weights = expected.adjust(targets, weights)
        return targets, weights if factors is None else weights * factors

    def _decide(self, with_totals: bool, targets: np.ndarray, weights: np.ndarray, _: object) -> Results:
        if not self._class_count:
            return (np.einsum("ij,ij->i", targets, weights) / weights.sum(axis=1),)
        labels, totals = tally_compactly(targets, weights, self._class_count)
        return (pick_winners(labels, totals), labels, totals)[: 3 if with_totals else 1]

    def _iter_running_outcomes(self, weighting: str, ks: Sequence[int], with_totals: bool) -> Iterator[Results]:
        found = self.block.found
        vote_factors = vote_weights(found.first(self.block.max_k), weighting)
        weights = vote_factors if self._class_weights is None else vote_factors * self._class_weights
        outcomes: Iterator[Results]
        if self._class_count:
            tallies = running_votes.iter_tallies(self._targets, weights, self._class_count, ks)
            outcomes = (tally[: 3 if with_totals else 1] for tally in tallies)
        else:
            outcomes = ((means,) for means in running_votes.iter_means(self._targets, weights, ks))
        is_tied = (found.distances[:, :-1] == found.distances[:, 1:]) & (found.positions[:, 1:] >= 0)
        if not len(tied_queries := np.flatnonzero(is_tied[:, np.array(ks) - 1].any(axis=1))):
            yield from outcomes
            return
        representatives = np.arange(len(weights))
        if (ties := self.block.ties) is not None:
            representatives[ties.queries] = ties.representatives[ties.cases]
        queries, indices = np.unique(representatives[tied_queries], return_inverse=True)
        shared_tallies = self._iter_shared_tallies(queries, weights[queries], vote_factors[:, -1], ks)
        for outcome, (labels, totals) in zip(outcomes, shared_tallies, strict=True):
            if self._class_count:
                shared = (pick_winners(labels, totals), labels, totals)[: len(outcome)]
            else:
                shared = (totals[:, 0] / totals[:, 1],)
            yield overwrite_rows(tuple(map(np.array, outcome)), tied_queries, tuple(each[indices] for each in shared))

    def _iter_shared_tallies(
        self, queries: np.ndarray, weights: np.ndarray, last_weights: np.ndarray, ks: Sequence[int]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For the sorted indices `queries`. A regression has two totals: of the weighted values, and of the weights."""
        block, max_k = self.block, self.block.max_k
        starts, ends = running_votes.find_runs(Found(*(array[queries] for array in block.found)))
        starts, ends = starts[:, :-1], ends[:, :-1].copy()
        is_inside = ends <= max_k
        rows = np.nonzero(is_inside)[0]
        parts = [
            Entries(rows, labels, amounts, starts[is_inside], ends[is_inside])
            for labels, amounts in self._list_amounts(self._targets[queries][is_inside], weights[is_inside])
        ]
        if (ties := block.ties) is not None:  # The last run extends beyond `found`.
            for cases, positions in ties.iter_voters(np.flatnonzero(np.isin(ties.representatives, queries)), 0):
                tied_queries, is_voter = ties.representatives[cases], positions >= 0
                rows = np.searchsorted(queries, tied_queries)
                run_ends = (starts[rows, -1] + np.count_nonzero(is_voter, axis=1)).astype(ends.dtype)
                ends[rows] = np.where(is_inside[rows], ends[rows], run_ends[:, None])
                tied = VoterBlock(tied_queries, positions, last_weights[tied_queries, None] * is_voter)
                labels, totals = self._tally(*self._cast_votes(False, tied))
                used, columns = np.nonzero(totals)
                amounts = totals[used, columns]
                parts.append(
                    Entries(rows[used], labels[used, columns], amounts, starts[rows[used], -1], run_ends[used])
                )
        entries = Entries(*map(np.concatenate, zip(*parts, strict=True)))
        return running_votes.iter_shared_tallies(entries, starts, ends, self._class_count or 2, ks)

    def _list_amounts(self, targets: np.ndarray, weights: np.ndarray) -> list[Results]:
        """Return (labels, amounts) for single votes."""
        if self._class_count:
            return [(targets, weights)]
        return [(np.zeros(len(targets), int), targets * weights), (np.ones(len(targets), int), weights)]

    def _tally(self, targets: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._class_count:
            return tally_compactly(targets, weights, self._class_count)
        totals = np.column_stack([np.einsum("ij,ij->i", targets, weights), weights.sum(axis=1)])
        return np.broadcast_to([0, 1], totals.shape), totals
