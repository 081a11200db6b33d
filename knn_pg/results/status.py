"""How a model is doing."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any

from knn_pg.results.display import Result, Table


@dataclass(frozen=True, kw_only=True, repr=False)
class Status(Result):
    """Counts are of the rows that the caller may see. What is unknown, or not theirs to know, is None."""

    name: str
    table: str
    key: str | list[str]
    where: dict[str, Any] | None = None
    features: list[str]
    target: str | list[str] | None
    task: str | None
    k: int
    metric: str
    p: float | None
    weights: str
    adjust: bool = False
    before: str | None = None
    location: list[str] | None = None
    chosen: list[str] = field(default_factory=list)  # The options that auto=True settled.
    left_out: dict[str, str] = field(default_factory=dict)  # By features="*", each with the reason.
    scaling: dict[str, str]
    feature_weights: dict[str, float]
    rows: int | None = None  # That can be neighbours.
    skipped: int | None = None  # For lack of a value.
    without_target: int | None = None  # Neighbours that do not vote.
    pending: int | None = None  # Logged changes that are not in the index yet. Searches see them.
    drift: dict[str, float] = field(default_factory=dict)  # Of each number's mean or spread, in deviations.
    search: str | None = None  # How SQL finds candidates: cells, hnsw or scan.
    reason: str | None = None  # Why this role's searches do not use the index, if they do not.
    search_recall: float | None = None
    measured_recall: float | None = None
    bytes: int | None = None
    fitted_at: datetime | None = None
    problem: str | None = None  # What is wrong, and the remedy.

    @property
    def needs_refresh(self) -> bool:
        return self.problem is not None

    def choices(self) -> str:
        """What auto=True chose, in a sentence."""
        values = vars(self) | {"scaling": next(iter(self.scaling.values()), "none")}
        return f"Chosen by auto: {', '.join(f'{name}={values[name]}' for name in self.chosen)}."

    def parts(self) -> Iterator[Table | str]:
        apart = ("features", "scaling", "feature_weights", "drift", "problem", "reason", "chosen", "left_out")
        shown = ((each.name, getattr(self, each.name)) for each in fields(self) if each.name not in apart)
        rows = [(name, value.replace(microsecond=0) if isinstance(value, datetime) else value) for name, value in shown]
        yield Table(("model", self.name), [row for row in rows[1:] if row[1] is not None])
        drift = {name: round(each, 2) for name, each in self.drift.items()}
        features = [
            (name, self.scaling.get(name), self.feature_weights[name], drift.get(name)) for name in self.features
        ]
        yield Table(("feature", "scaling", "weight", "drift"), features)
        if self.chosen:
            yield self.choices()
        if self.left_out:
            yield Table(("left out", "because it"), list(self.left_out.items()))
        if said := self.problem or self.reason:
            yield said
