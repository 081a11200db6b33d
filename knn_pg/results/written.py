"""What load and the whole-table jobs did."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Written:
    """What a whole-table job did."""

    table: str
    rows: int  # In that table.
    skipped: int  # Rows of the source without a result: they lack features, or have no neighbor.


class Predicted(Written):
    """Its `rows` are those of the source."""


@dataclass(frozen=True)
class Loaded:
    table: str  # As SQL spells it.
    rows: int
    key: str | list[str] | None  # None for a table that already existed without a primary key.
    columns: dict[str, str]  # The SQL type of each.
