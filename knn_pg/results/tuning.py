"""The score of every setting that was tried."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from knn_pg._annotations import mpl_figure
from knn_pg.results.display import Result, Table, new_figure, shown_as

_MOST_SHOWN = 10


@dataclass(frozen=True, kw_only=True, repr=False)
class Tuning(Result):
    """Each of `results` holds the keys of `best_params`, and score, std (between folds) and rank."""

    best_params: dict[str, Any]  # k, and each other option that was given.
    best_score: float
    scoring: str
    positive_class: Any = None  # If the score is about one of two classes, the rarer one.
    results: list[dict[str, Any]]
    rows: int
    scored: int  # How many predictions were scored for each setting.
    cv: str  # The folds, in words.
    notes: list[str] = field(default_factory=list)

    def parts(self) -> Iterator[Table | str]:
        about = "" if self.positive_class is None else f" for class {self.positive_class}"
        yield f"Best: {_setting(self.best_params)}, with {self.scoring} {shown_as(self.best_score)}{about}"
        best = sorted(self.results, key=lambda each: each["rank"])[:_MOST_SHOWN]
        rows = [[each[name] for name in ("rank", *self.best_params, "score", "std")] for each in best]
        title = f"The best {len(best)} of {len(self.results)} settings: {self.cv} on {self.rows:,} rows"
        yield Table(("rank", *self.best_params, self.scoring, "std"), rows, title)
        yield from self.notes

    def plot(self, path: str | PathLike[str] | None = None) -> "mpl_figure.Figure":
        """Score against k, in a band of one deviation between folds. Saved to `path`, if one is given."""
        figure = new_figure((7, 4))
        axes = figure.subplots()
        for label, curve in self._curves().items():
            ks = [each["k"] for each in curve]
            (line,) = axes.plot(ks, [each["score"] for each in curve], marker=".", label=label or None)
            low, high = ([each["score"] + side * (each["std"] or 0) for each in curve] for side in (-1, 1))
            axes.fill_between(ks, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        k = self.best_params["k"]
        axes.plot(k, self.best_score, "k*", markersize=14, label=f"best: k={k}")
        axes.set(xlabel="k", ylabel=self.scoring, title=self.cv.capitalize())
        axes.locator_params(axis="x", integer=True)
        for text in axes.legend().get_texts():
            text.set_parse_math(False)
        if path is not None:
            figure.savefig(path)
        return figure

    def _curves(self) -> dict[str, list[dict[str, Any]]]:
        curves: dict[str, list[dict[str, Any]]] = {}
        for each in self.results:
            others = {name: each[name] for name in self.best_params if name != "k"}
            curves.setdefault(_setting(others), []).append(each)
        return curves


def _setting(params: dict[str, Any]) -> str:
    return ", ".join(f"{name}={shown_as(value)}" for name, value in params.items())
