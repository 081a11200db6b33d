"""What a model has learned of each feature's effect on its target."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from os import PathLike
from typing import Any, NamedTuple

from knn_pg._annotations import mpl_figure
from knn_pg.results.display import Result, Table, new_figure, shown_as

_MOST_SHOWN = 20
_MOST_DRAWN = 12
_MOST_OUTPUTS_DRAWN = 10


class Output(NamedTuple):
    """An amount, or the log-odds of a label against the target's commonest. None: rare labels, or one with no row."""

    target: str
    label: Any = None
    against: Any = None
    intercept: float | None = None  # None for an amount.
    relative: bool = False  # The effects are on the amount's logarithm: 0.1 is about 10% more.


class Shape(NamedTuple):
    """Each list has an entry for each of `at`, and a last one for a missing number or any other label."""

    kind: str  # number or category
    at: list[Any]  # A number's knots, between which it is straight and beyond which it is level. Or the labels.
    positions: list[float]  # What learned distances are measured between.
    effects: list[list[float]]  # For each output.
    dates: bool = False  # The knots are seconds since 1970.


@dataclass(frozen=True, kw_only=True, repr=False)
class Shapes(Result):
    """An effect is measured from the average row's, in the target's units or in log-odds."""

    outputs: list[Output]
    features: dict[str, Shape]  # Those that vary most over the rows first.

    def parts(self) -> Iterator[Table | str]:
        rows = []
        for name, shape in list(self.features.items())[:_MOST_SHOWN]:
            at, effects = [*_values(shape), _last(shape)], (shape.effects or [shape.positions])[0]
            low, high = (effects.index(pick(effects)) for pick in (min, max))
            rows.append((name, effects[low], at[low], effects[high], at[high]))
        yield Table(("feature", "lowest", "at", "highest", "at"), rows, f"Effects on {self._names()[0]}")
        if len(self.features) > _MOST_SHOWN or len(self.outputs) > 1:
            yield "The rest is in .features, and .plot() draws it."

    def plot(self, path: str | PathLike[str] | None = None) -> "mpl_figure.Figure":
        """The 12 features that matter most, on one scale. Saved to `path`, if one is given."""
        drawn, names = list(self.features.items())[:_MOST_DRAWN], self._names()[:_MOST_OUTPUTS_DRAWN]
        across = min(len(drawn), 4)
        figure = new_figure((3 * across + 1, 2.8 * math.ceil(len(drawn) / across) + 0.4))
        panels = figure.subplots(math.ceil(len(drawn) / across), across, sharey=True, squeeze=False).ravel()
        for axes, (name, shape) in zip(panels, drawn, strict=False):
            _draw(axes, shape, names)
            axes.set_title(shown_as(name), parse_math=False)
        for axes in panels[len(drawn) :]:
            axes.remove()
        figure.suptitle(f"Effects on {names[0] if len(names) == 1 else 'each output'}", parse_math=False)
        if len(names) > 1:
            for text in figure.legend(panels[0].lines, names, loc="outside right upper").get_texts():
                text.set_parse_math(False)
        if path is not None:
            figure.savefig(path)
        return figure

    def _names(self) -> list[str]:
        return [shown_as(_name(each)) for each in self.outputs] or ["nothing: there is one class"]


def _name(output: Output) -> str:
    if output.intercept is None:
        return f"log({output.target})" if output.relative else output.target
    return f"the log-odds of {output.label} against {output.against}"


def _values(shape: Shape) -> list[Any]:
    if shape.dates and shape.at[0] > -6e10 and shape.at[-1] < 2e11:
        return [datetime(1970, 1, 1) + timedelta(seconds=each) for each in shape.at]
    return shape.at


def _last(shape: Shape) -> str:
    return "(missing)" if shape.kind == "number" else "(other)"


def _draw(axes: Any, shape: Shape, names: list[str]) -> None:
    if shape.kind == "number":
        for effects in shape.effects[: len(names)]:
            axes.plot(_values(shape), effects[:-1], marker=".")
        if isinstance(shape.at[0], bool):
            axes.set_xticks(shape.at, map(shown_as, shape.at))
        axes.tick_params("x", labelrotation=30)
    else:
        order = sorted(range(len(shape.at)), key=shape.positions.__getitem__)
        order = order if len(order) <= _MOST_DRAWN else order[: _MOST_DRAWN // 2] + order[-_MOST_DRAWN // 2 :]
        for effects in shape.effects[: len(names)]:
            axes.plot([effects[i] for i in order], "o")
        labels = [shown_as("(NULL)" if shape.at[i] is None else shape.at[i])[:16] for i in order]
        axes.set_xticks(range(len(order)), labels, rotation=60, ha="right", fontsize="small", parse_math=False)
    axes.axhline(0, color="grey", linewidth=0.5)
