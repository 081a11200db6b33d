"""Why a row got its prediction."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from knn_pg.results.display import Result, Share, Table, jsonable, shown_as

_MAX_PRINTED_NEIGHBORS = 50  # Up to 1,000 tied rows can vote.
_MOST_COLUMNS = 6
_MOST_FEATURES = 20
_MOST_COMPARABLES = 10
_MOST_ADJUSTED = 5
_MAX_LABELS = 20


@dataclass(frozen=True, kw_only=True)
class Voter:
    """A neighbour, with its part in a prediction."""

    key: Any
    distance: float
    target: Any = None
    vote: float | None = None  # Its share of the vote.
    row: dict[str, Any] = field(default_factory=dict)  # The columns asked for and its features, in their own units.
    shares: dict[str, float] = field(default_factory=dict)  # Each feature's share of its distance.
    # Under `adjust`, what each feature's difference from the query adds to its target, or to its label's log-odds.
    adjustments: dict[str, float] = field(default_factory=dict)
    adjusted: float | None = None  # Its target plus those. The prediction is the sum of these times the votes.

    def to_dict(self) -> dict[str, Any]:
        """Every field, in types that `json.dumps` takes."""
        return dict(jsonable(self))


@dataclass(frozen=True, kw_only=True, repr=False)
class Explanation(Result):
    """With several targets, `prediction` and each `target` are dicts by target name, or lists.

    `votes` then maps each target's name to the shares of its labels. A neighbour's vote and adjustments
    are about the first target.
    """

    prediction: Any = None
    query: dict[str, Any]
    columns: list[str] = field(default_factory=list)  # Those that were asked for.
    neighbors: list[Voter]
    votes: dict[Any, Any] | None = None  # Each label's probability. None for a regression.
    shares: dict[str, float]  # Each feature's share of the distance, over all the neighbours.

    def parts(self) -> Iterator[Table | str]:
        if self.prediction is not None:
            yield f"Prediction: {shown_as(_targets(self.prediction))}"
        if self.votes:
            yield from _vote_tables(self.votes, "Votes")
        if not self.neighbors:
            yield "No row is a neighbour of this one."
            return
        if self.neighbors[0].adjustments:
            yield from (self._comparables(), self._adjustments())
            return
        ranked = sorted(self.shares, key=lambda name: -self.shares[name])
        yield self._neighbor_table(ranked[:_MOST_COLUMNS])
        if len(self.neighbors) > _MAX_PRINTED_NEIGHBORS:
            yield f"{len(self.neighbors) - _MAX_PRINTED_NEIGHBORS} more rows are in .neighbors."
        rows = [(name, self.query.get(name), Share(self.shares[name])) for name in ranked[:_MOST_FEATURES]]
        yield Table(("feature", "query", "share"), rows, "Share of the distance")
        if len(ranked) > _MOST_FEATURES:
            yield f"{len(ranked) - _MOST_FEATURES} more features are in .shares."

    def _neighbor_table(self, features: list[str]) -> Table:
        voted = any(each.target is not None for each in self.neighbors)
        some = f", with the {len(features)} features that differ most" * (len(features) < len(self.shares))
        features = list(dict.fromkeys([*self.columns, *features]))
        columns = ["key", "distance", *(("target", "vote") if voted else ()), *features]
        rows = [["query", *[None] * (len(columns) - len(features) - 1), *map(self.query.get, features)]]
        for each in self.neighbors[:_MAX_PRINTED_NEIGHBORS]:
            vote = (_targets(each.target), Share(each.vote or 0)) if voted else ()
            rows.append([each.key, each.distance, *vote, *map(each.row.get, features)])
        return Table(columns, rows, f"Neighbours{some}")

    def _comparables(self) -> Table:
        """Of amounts, the last rows are weighted means, so that the sheet adds up however many it shows."""
        amounts, rest = self.neighbors[0].adjusted is not None, self.neighbors[_MOST_COMPARABLES:]
        rows = [
            [each.key, *map(each.row.get, self.columns), each.distance, *_line([each], amounts)]
            for each in self.neighbors[:_MOST_COMPARABLES]
        ]
        for name, some in ((f"{len(rest)} more", rest), ("all", self.neighbors * amounts)):
            rows += [[name, *[None] * (len(self.columns) + 1), *_line(some, amounts)]] if some else []
        about = f", for {next(iter(self.prediction))}" if isinstance(self.prediction, Mapping) else ""
        figures = ("target", "adjustment", "adjusted", "weight") if amounts else ("target", "log-odds", "weight")
        return Table(("key", *self.columns, "distance", *figures), rows, f"Comparables{about}")

    def _adjustments(self) -> Table:
        shown, amounts = self.neighbors[:_MOST_ADJUSTED], self.neighbors[0].adjusted is not None
        sizes = {name: _mean(self.neighbors, lambda v, n=name: abs(v.adjustments[n])) for name in shown[0].adjustments}
        ranked = sorted(sizes, key=lambda name: -sizes[name])
        rest = ranked[_MOST_FEATURES // 2 :]
        lines = [(name, self.query.get(name), [name]) for name in ranked[: _MOST_FEATURES // 2]]
        lines += [(f"{len(rest)} more", None, rest)] * bool(rest) + [("all", None, ranked)]
        groups = [[each] for each in shown] + [self.neighbors] * amounts
        rows = [
            [name, value, *(_mean(some, lambda v, ns=names: sum(map(v.adjustments.get, ns))) for some in groups)]
            for name, value, names in lines
        ]
        columns = ("feature", "query", *(each.key for each in shown), *["all"] * amounts)
        return Table(columns, rows, "Adjustments" + " to the log-odds of each one's label" * (not amounts))


def _mean(voters: list[Voter], of: Callable[..., float]) -> float:
    weights = [each.vote or 0 for each in voters]
    weights = weights if any(weights) else [1] * len(voters)
    return sum(weight * of(each) for weight, each in zip(weights, voters, strict=True)) / sum(weights)


def _line(voters: list[Voter], amounts: bool) -> list[Any]:
    weight, change = Share(sum(each.vote or 0 for each in voters)), _mean(voters, lambda v: sum(v.adjustments.values()))
    if not amounts:
        return [_targets(voters[0].target), change, weight] if len(voters) == 1 else [None, None, weight]
    target = _mean(voters, lambda v: float(v.target[0] if isinstance(v.target, list) else v.target))
    return [target, change, _mean(voters, lambda v: v.adjusted), weight]


def _vote_tables(votes: Mapping[Any, Any], title: str) -> Iterator[Table | str]:
    if all(isinstance(each, Mapping) for each in votes.values()):
        for target, shares in votes.items():
            yield from _vote_tables(shares, f"Votes on {target}") if shares else ()
    else:
        ranked = sorted(votes.items(), key=lambda pair: -pair[1])
        rows = [(label, Share(share)) for label, share in ranked if share]
        yield Table(("label", "vote"), rows[:_MAX_LABELS], title)
        if len(rows) > _MAX_LABELS:
            yield f"{len(rows) - _MAX_LABELS:,} more labels are in .votes."


def _targets(value: Any) -> Any:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} = {shown_as(each)}" for name, each in value.items())
    return value
