"""The kinds of feature: which columns are of each, and the rules that it follows."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

from knn_pg._recipe.choices import Choices

if TYPE_CHECKING:
    from knn_pg._recipe.recipe import Column

Kind = Literal["number", "category", "tags", "vector"]

LABEL_FORMS = ("text", "padded", "caseless", "uuid")
_COUNTABLE_FORMS = ("number", "real", "bool")  # Amounts, unless they are said to be labels.
_AMOUNT_FORMS = (*_COUNTABLE_FORMS, "date", "timestamp", "time", "interval")


class Rules(NamedTuple):
    takes: Callable[["Column", bool], bool]  # Whether a column is of this kind, given whether it is `categorical`.
    scaled: bool = False  # It has a scaling.
    shaped: bool = False  # An additive model has a shape for it, by which it can be scaled too.
    labels: bool = False  # It is encoded with a dimension for each label, and is never missing: NULL is a value.
    listed: bool = False  # A value is a list.
    differing: float = 1  # In how many encoded dimensions two values can differ.
    unit: Callable[[float], float] = lambda p: 1.0  # What those dimensions are multiplied by, under a p-norm.


def _is_number(column: "Column", categorical: bool) -> bool:
    return not column.is_array and not categorical and column.form in _AMOUNT_FORMS


def _is_category(column: "Column", categorical: bool) -> bool:
    return not column.is_array and (column.form in LABEL_FORMS or (categorical and column.form in _COUNTABLE_FORMS))


def _is_tags(column: "Column", categorical: bool) -> bool:
    """An array of fractions is more likely a point, and as tags would give wrong neighbours without a word."""
    if column.type in ("real[]", "double precision[]") or (column.type == "numeric[]" and not categorical):
        return False
    return column.is_array and column.form in (*LABEL_FORMS, *_COUNTABLE_FORMS)


def _is_vector(column: "Column", categorical: bool) -> bool:
    return not column.is_array and not categorical and column.form == "vector"


#: In the order in which features are stored and added up.
KINDS = Choices(
    "kind of feature",
    {
        "number": Rules(_is_number, scaled=True, shaped=True),
        # Two categories then differ by 1 under any metric.
        "category": Rules(_is_category, shaped=True, labels=True, differing=2, unit=lambda p: 0.5 ** (1 / p)),
        "tags": Rules(_is_tags, labels=True, listed=True, differing=math.inf),
        "vector": Rules(_is_vector, listed=True, differing=math.inf),
    },
)
