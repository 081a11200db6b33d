"""How well a model predicts rows that it has not seen."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from knn_pg.results.display import Result, Table

_MOST_REPORTED = 30
_MOST_CONFUSED = 12


@dataclass(frozen=True, kw_only=True, repr=False)
class Evaluation(Result):
    """Each score is also an attribute: accuracy, balanced_accuracy, auc, f1, log_loss and brier_score; or mae, rmse
    and r2.

    A score is the mean over the folds, and over the targets. With two classes f1 is that of the rarer one,
    `positive_class`; with more, f1 and auc are plain means over the classes.
    """

    task: str
    rows: int
    scored: int  # How many predictions were scored.
    cv: str  # The folds, in words.
    scores: dict[str, float]
    baseline: dict[str, float]  # Of always predicting the mean, or the majority class and the class frequencies.
    std: dict[str, float]  # Between folds. NaN under leave-one-out.
    positive_class: Any = None
    labels: list[Any] = field(default_factory=list)
    report: dict[Any, dict[str, float]] = field(default_factory=dict)  # precision, recall, f1, support
    confusion_matrix: list[list[int]] | None = None  # [actual][predicted], in the order of `labels`.
    targets: dict[str, Evaluation] = field(default_factory=dict)  # With several, each one's own.
    notes: list[str] = field(default_factory=list)

    def __getattr__(self, name: str) -> float:
        try:
            return float(vars(self)["scores"][name])
        except KeyError:
            raise AttributeError(f"This evaluation has no {name!r}. Its scores are in .scores.") from None

    def parts(self) -> Iterator[Table | str]:
        yield self._score_table(f"{self.cv.capitalize()} on {self.rows:,} rows")
        yield from self._class_tables()
        for name, each in self.targets.items():
            yield each._score_table(f"Target {name}")
            yield from each._class_tables()
        yield from self.notes

    def _score_table(self, title: str) -> Table:
        guess = "majority" if self.task == "classification" else "mean"
        named = {} if self.positive_class is None else {"f1": f"f1 of {self.positive_class}"}
        rows = [
            [named.get(name, name), *(_known(each[name]) for each in (self.scores, self.std, self.baseline))]
            for name in self.scores
        ]
        return Table(("score", "model", "std", f"baseline ({guess})"), rows, title)

    def _class_tables(self) -> Iterator[Table | str]:
        if self.report:
            rows = [(label, *each.values()) for label, each in self.report.items()]
            yield Table(("class", "precision", "recall", "f1", "support"), rows[:_MOST_REPORTED], "Classes")
        if len(self.report) > _MOST_REPORTED:
            yield f"{len(self.report) - _MOST_REPORTED:,} more classes are in .report."
        if self.confusion_matrix and len(self.labels) <= _MOST_CONFUSED:
            rows = [(label, *row) for label, row in zip(self.labels, self.confusion_matrix, strict=True)]
            yield Table(("actual", *self.labels), rows, "Confusion matrix (a column for each prediction)")


def _known(score: float) -> float | None:
    return score if score == score else None
