"""The recipe of a model, and the checks of a single argument."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, Literal, TypedDict, get_args

from knn_pg._recipe.choices import Choices
from knn_pg._recipe.kinds import KINDS, Kind, Rules
from knn_pg._recipe.metrics import METRICS
from knn_pg._recipe.scalings import PINNED, SCALINGS, Pin, is_learned
from knn_pg._recipe.weightings import WEIGHTS
from knn_pg.errors import InvalidInput, Option

MAX_K = 10_000
MAX_FEATURES = 500
LOCATION = "location"  # The name of that feature.
LARGEST_VALUE = 1e100  # Anything beyond counts as infinite, so that no square overflows.

Task = Literal["classification", "regression"]
Missing = Literal["skip", "impute"]
TASKS = get_args(Task)
#: The options that `auto` can settle.
DEFAULTS: dict[str, Any] = {"scaling": "standard", "metric": "euclidean", "k": 5, "weights": "uniform", "adjust": False}
#: Omitted from the JSON while unset, so that a refresh does not change a recipe that was stored without them.
OPTIONAL_KEYS = ("groups", "shared_fit", "restricted_auto", "calibration")
MISSING = Choices("way with missing values", {"skip": False, "impute": True})  # Whether it imputes.


class CalibrationParameters(TypedDict):
    """Maps votes to probabilities. Every role can read a recipe, so this holds no label and no class frequency."""

    pseudocount: float
    exponent: float


DEFAULT_CALIBRATION = CalibrationParameters(pseudocount=0.0, exponent=1.0)


@dataclass(frozen=True)
class Column:
    name: str
    form: str = "number"  # How its values, or an array's elements, are read: number, date, text, uuid...
    type: str = "double precision"  # As a cast spells it. For a domain, the type beneath.
    declared: str = "double precision"

    @property
    def is_integer(self) -> bool:
        return self.type in ("smallint", "integer", "bigint")

    @property
    def is_array(self) -> bool:
        return self.type.endswith("[]")

    @property
    def is_numeric(self) -> bool:
        return self.form in ("number", "real")


@dataclass(frozen=True)
class CompositeKey(Column):
    """Several columns as one key, which travels as the text of a JSON array."""

    parts: tuple[Column, ...] = ()

    @classmethod
    def of(cls, parts: Iterable[Column]) -> CompositeKey:
        parts = tuple(parts)
        return cls(", ".join(part.name for part in parts), "composite", "text", "text", parts)


@dataclass(frozen=True)
class FilterColumn(Column):
    called: str = ""  # In the filter, which stays as it is when the column is renamed.


@dataclass(frozen=True)
class Feature(Column):
    kind: Kind = "number"
    dims: int = 1
    scaling: str = "standard"
    weight: float = 1.0
    pin: Pin | None = field(default=None, hash=False)

    def scaled_by(self, given: Any) -> Feature:
        """By the name of a scaling, or by a pin."""
        if not isinstance(given, Mapping):
            check_choice("scaling", given, SCALINGS)
            return replace(self, scaling=given, pin=None)
        centre, scale = given.get("centre"), given.get("scale")
        if (
            len(given) != 2
            or not is_number(centre, -LARGEST_VALUE, LARGEST_VALUE)
            or not is_number(scale, 1e-100, 1e100)
        ):
            raise InvalidInput(
                f'The scaling of "{self.name}" is {dict(given)!r}.',
                "Give a finite centre and a scale above 0, as in {}.",
                Option("scaling", {self.name: {"centre": 1500, "scale": 600}}),
            )
        return replace(self, scaling=PINNED, pin=Pin(centre=float(given["centre"]), scale=float(given["scale"])))

    @property
    def rules(self) -> Rules:
        return KINDS[self.kind]

    @property
    def slotted(self) -> bool:
        """Whether it is measured with a dimension for each label."""
        return self.rules.labels and not is_learned(self.scaling)


@dataclass(frozen=True)
class Recipe:
    """Everything that defines a model's answers, apart from the rows."""

    features: tuple[Feature, ...]
    name: str = ""
    table: str = ""  # Quoted and schema-qualified.
    key: Column = Column("id", type="bigint")
    targets: tuple[Column, ...] = ()
    multi_output: bool = False  # The target was given as a list.
    task: str | None = None
    k: int = 5
    metric: str = "euclidean"
    p: float | None = None
    weights: str = "uniform"
    class_weight: str | Mapping[Any, float] | None = None
    same: tuple[Column, ...] = ()
    where: Mapping[str, Any] | None = field(default=None, hash=False)
    where_columns: tuple[FilterColumn, ...] = ()
    missing: str | None = None
    search_recall: float | None = None
    learned: bool = False  # The feature weights were learned, not given.
    before: tuple[Feature, ...] = ()  # At most one.
    location: bool = False  # The last two features are a latitude and a longitude, which count as one.
    index: bool = True
    adjust: bool = False
    chosen: tuple[str, ...] = ()  # The options that auto=True settled,
    scoring: str | None = None  # and the score that it was told to go by.
    automatic: tuple[str, ...] = ()  # Which of k and feature_weights were given as "auto", and features as "*".
    pinned: bool = False  # It was exported with its fit, which no refresh changes.
    left_out: Mapping[str, str] = field(default_factory=dict, hash=False)  # By features="*", each with the reason.
    groups: tuple[Column, ...] = ()  # Rows that are equal in these stay on one side of each fold. No search reads them.
    shared_fit: bool = False  # Allows `revealing_option` under row-level security.
    restricted_auto: bool = False  # auto=True skipped the candidates that have a `revealing_option`.
    calibration: CalibrationParameters | None = field(default=None, hash=False)  # For classes under auto=True.

    @property
    def power(self) -> float:
        return METRICS[self.metric].power or float(self.p or 2)

    @property
    def cosine(self) -> bool:
        return METRICS[self.metric].cosine

    @property
    def imputes(self) -> bool:
        return MISSING[self.missing or "skip"]

    @property
    def needs_rows(self) -> bool:
        """Whether it has no scaling until its table has rows. As knn._needs_rows has it."""
        measured = [each for each in self.features if not each.rules.labels and not each.pin]
        return any(self.imputes or each.scaling != "none" for each in measured)

    @property
    def learned_scaling(self) -> str | None:
        """The scaling of all numbers and categories, if it is a learned one."""
        return next((feature.scaling for feature in self.features if is_learned(feature.scaling)), None)

    @property
    def located(self) -> tuple[Feature, ...]:
        return self.features[-2:] if self.location else ()

    @property
    def place(self) -> int | None:
        """Where the latitude is among the numbers."""
        return len(self.of("number")) - 2 if self.location else None

    @property
    def on_globe(self) -> bool:
        """Whether a distance is simply a great circle, which grows with the straight line between two sketches."""
        return self.located == self.features and self.power == 2

    @property
    def names(self) -> list[str]:
        """Of the features as users know them."""
        return [each.name for each in self.features if each not in self.located] + [LOCATION] * self.location

    @property
    def shaped(self) -> list[Feature]:
        """The features that an additive model has shapes for."""
        return [feature for feature in self.features if feature.rules.shaped and feature not in self.located]

    def k_or(self, given: Any) -> int:
        return self.k if given is None else check_count("k", given)

    @property
    def has_shapes(self) -> bool:
        return self.adjust or bool(self.learned_scaling)

    @property
    def revealing_option(self) -> Option | None:
        """The first option whose fit holds a single row's value or a label's effect."""
        for feature in self.features:
            if not feature.pin and SCALINGS[feature.scaling].reveals_rows:
                return Option("scaling", feature.scaling)
        return Option("adjust", True) if self.adjust else None

    @property
    def beyond(self) -> int:
        """How many rows after the k-th it takes to weigh the votes."""
        return WEIGHTS[self.weights].beyond

    @property
    def asked(self) -> list[Column]:
        """What a query gives."""
        return list({column.name: column for column in (*self.features, *self.before, *self.same)}.values())

    @property
    def amounts(self) -> list[Feature]:
        """Those of them that are read as numbers."""
        return [*self.of("number"), *self.before]

    @property
    def mixed(self) -> bool:
        """Whether vectors are brought to unit length, as they are beside any other feature."""
        return len(self.features) > 1

    @property
    def lone_vector(self) -> bool:
        """Whether a row simply is its one vector, as embeddings mostly are."""
        return not self.mixed and self.features[0].kind == "vector" and self.features[0].weight == 1

    @property
    def columns(self) -> list[Column]:
        """Every column that the model reads, the key first."""
        every = [*parts_of(self.key), *self.features, *self.targets, *self.same, *self.before, *self.where_columns]
        return list({column.name: column for column in every}.values())

    @property
    def by_kind(self) -> list[Feature]:
        """The order in which features are stored and added up."""
        order = list(KINDS.values())
        return sorted(self.features, key=lambda feature: order.index(feature.rules))

    def of(self, kind: Kind) -> list[Feature]:
        return [feature for feature in self.features if feature.kind == kind]

    def to_json(self) -> dict[str, Any]:
        """The public part: labels are data, so class weights are stored with the fit."""
        stored = asdict(self, dict_factory=lambda pairs: dict(pair for pair in pairs if pair != ("pin", None)))
        stored = {key: each for key, each in stored.items() if each or key not in OPTIONAL_KEYS}
        return stored | {"class_weight": {} if isinstance(self.class_weight, Mapping) else self.class_weight}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Recipe:
        """Keys that a later release added are passed over."""
        key = [Column(**_known(Column, part)) for part in stored["key"].get("parts", [stored["key"]])]
        columns: dict[str, Any] = {
            "key": CompositeKey.of(key) if "parts" in stored["key"] else key[0],
            "where_columns": tuple(FilterColumn(**_known(FilterColumn, c)) for c in stored.get("where_columns", ())),
            "features": tuple(Feature(**_known(Feature, each)) for each in stored["features"]),
            "targets": tuple(Column(**_known(Column, each)) for each in stored["targets"]),
            "same": tuple(Column(**_known(Column, each)) for each in stored["same"]),
            "before": tuple(Feature(**_known(Feature, each)) for each in stored.get("before", ())),
            "groups": tuple(Column(**_known(Column, each)) for each in stored.get("groups", ())),
            "chosen": tuple(stored.get("chosen", ())),
            "automatic": tuple(stored.get("automatic", ())),
        }
        return cls(**_known(cls, stored) | columns)


def _known(record: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: stored[field.name] for field in fields(record) if field.name in stored}


def parts_of(key: Column) -> tuple[Column, ...]:
    return key.parts if isinstance(key, CompositeKey) else (key,)


def is_number(given: Any, lowest: float, highest: float) -> bool:
    if isinstance(given, bool) or not isinstance(given, Real):
        return False
    return lowest <= (given if isinstance(given, int) else float(given)) <= highest


def check_choice(option: str, given: Any, choices: Collection[str]) -> None:
    if not isinstance(given, str) or given not in choices:
        raise InvalidInput(f"There is no {option} {given!r}. Use one of: {', '.join(choices)}.")


def check_count(option: str, given: Any, lowest: int = 1) -> int:
    if not isinstance(given, Integral) or not is_number(given, lowest, MAX_K):
        raise InvalidInput(f"{option} is {given!r}. Give a whole number from {lowest} to {MAX_K}.")
    return int(given)


def check_positive(option: str, given: Any) -> int:
    if not isinstance(given, Integral) or not is_number(given, 1, math.inf):
        raise InvalidInput(f"{option} is {given!r}. Give a whole number above 0.")
    return int(given)
