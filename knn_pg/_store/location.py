"""Two columns as one feature: a place on the Earth."""

from collections.abc import Mapping
from typing import Any

from knn_pg._db.describe import Table
from knn_pg._db.expressions import of
from knn_pg._db.steps import Steps, row
from knn_pg._recipe.recipe import LOCATION, Column
from knn_pg.errors import InvalidInput, Option


def coordinates(source: Table, given: Any, member: str) -> Steps[list[Column]]:
    """The latitude and the longitude, or nothing."""
    if given is None:
        return []
    found = source.some(given)
    if len(set(found)) != 2 or len(found) != 2 or any(each.is_array or not each.is_numeric for each in found):
        raise InvalidInput(
            "A location is two number columns, in degrees.", "Pass {}.", Option("location", ["latitude", "longitude"])
        )
    lat, lon = map(of, found)
    total, impossible, swapped = yield from row(
        f"SELECT count(*), count(*) FILTER (WHERE {lat} NOT BETWEEN -90 AND 90 OR {lon} NOT BETWEEN -180 AND 180),"
        f" count(*) FILTER (WHERE {lon} BETWEEN -90 AND 90 AND {lat} BETWEEN -180 AND 180)"
        f" FROM {source.name} _s WHERE {member} AND knn._present({lat}) AND knn._present({lon})"
    )
    if impossible > total / 2:
        names = [each.name for each in found]
        cause = f'In {impossible:,} of {total:,} rows, "{names[0]}" is beyond 90 degrees or "{names[1]}" beyond 180.'
        if swapped > total / 2:
            raise InvalidInput(f"{cause} They are probably swapped.", "Pass {}.", Option("location", names[::-1]))
        raise InvalidInput(
            f"{cause} They are probably swapped, or in other units. Give latitude and longitude in degrees,"
            " and subtract 360 from longitudes that run on past 180."
        )
    return found


def for_both(settings: Any, located: list[Column]) -> Any:
    """Settings by feature, with that of the location given to its two columns."""
    if not located or not isinstance(settings, Mapping) or LOCATION not in settings:
        return settings
    others = {name: each for name, each in settings.items() if name != LOCATION}
    return others | {column.name: settings[LOCATION] for column in located}
