"""The scalings: how a number feature is brought to a common scale, as scikit-learn's scalers do it.

NumPy is imported where it is used, since a single search never loads it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple, TypedDict

from knn_pg._recipe.choices import Choices

if TYPE_CHECKING:
    from numpy import ndarray

Scaling = Literal["standard", "minmax", "robust", "log", "none", "learned", "stretched"]
PINNED = "pinned"  # What a recipe calls the scaling of a number that was given a `Pin`.


class Pin(TypedDict):
    """A number x is scaled to (x - centre) / scale, whatever the rows."""

    centre: float
    scale: float


class Scaler(NamedTuple):
    fit: Callable[["ndarray"], tuple[float, float]]  # The centre and the scale of some transformed values.
    transform: Callable[["ndarray"], "ndarray"] | None = None
    learned: bool = False  # Numbers and categories become the positions that an additive model gives them.
    keeps_order: bool = True
    reveals_rows: bool = False  # The fit holds a single row's value or a label's effect.


def moments(x: "ndarray") -> tuple[float, float]:
    """The mean and the population's deviation."""
    return (x[0], 0.0) if x.min() == x.max() else (x.mean(), x.std())


def _range(x: "ndarray") -> tuple[float, float]:
    return (lowest := x.min()), x.max() - lowest


def _quartiles(x: "ndarray") -> tuple[float, float]:
    import numpy as np

    lower, median, upper = np.percentile(x, [25, 50, 75])
    return median, upper - lower


def _as_it_is(x: "ndarray") -> tuple[float, float]:
    return 0.0, 1.0


def _signed_log(x: "ndarray") -> "ndarray":
    import numpy as np

    return np.sign(x) * np.log1p(np.abs(x))


SCALINGS = Choices(
    "scaling",
    {
        "standard": Scaler(moments),
        "minmax": Scaler(_range, reveals_rows=True),
        "robust": Scaler(_quartiles, reveals_rows=True),
        "log": Scaler(moments, _signed_log),
        "none": Scaler(_as_it_is),
        "learned": Scaler(_as_it_is, learned=True, keeps_order=False, reveals_rows=True),
        "stretched": Scaler(_as_it_is, learned=True, reveals_rows=True),
    },
)


def is_learned(scaling: object) -> bool:
    """Of whatever a user gave for it."""
    return isinstance(scaling, str) and scaling in SCALINGS and SCALINGS[scaling].learned
