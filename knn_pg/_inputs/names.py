"""How a column name that someone typed finds its column."""

import unicodedata
from collections.abc import Iterable


def match_name(wanted: str, available: Iterable[str]) -> str | None:
    """The name itself, or else the only one that differs from it just in case, in spaces or in Unicode form."""
    names = list(available)
    if wanted in names:
        return wanted
    alike = [name for name in names if _folded(name) == _folded(wanted)]
    return alike[0] if len(alike) == 1 else None


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()
