"""Dates and timestamps as people write them."""

import re
from calendar import Month
from contextlib import suppress
from datetime import datetime
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from knn_pg._inputs.fields import Fields, some

_MONTH_NUMBERS = {month.name.lower()[:length]: month.value for month in Month for length in (3, 4, None)}
_MONTH = rf"(?:{'|'.join(_MONTH_NUMBERS)})\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_DATES = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.]\d{4}",
    r"\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d",  # Stricter, since 1.2.10 is a version and 10-20-30 a code.
    rf"{_DAY}[- /]{_MONTH}[- /](?:\d\d)?\d\d",
    rf"{_MONTH} {_DAY},? \d{{4}}",
)
_CLOCK = r"(\d\d?):(\d\d(?::\d\d(?:[.,]\d+)?)?) ?([ap]m)? ?(z|utc|gmt|[+-]\d\d(?::?\d\d)?)?"
MOMENT = rf"(?i:({'|'.join(_DATES)})(?:(?:t|,? +){_CLOCK})?)"
_ISO_TYPES = pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC")


def as_moments(fields: Fields) -> pa.ChunkedArray:
    """Dates if no field has a time, else timestamps, in UTC if they have offsets."""
    fields.require(fields.matching(MOMENT), "a date")
    for kind in _ISO_TYPES:
        with suppress(pa.ArrowInvalid):
            return fields.text.cast(kind)
    given = fields.conventions.options.date_order
    orders = [given] if given else ["dmy", "mdy"]
    readings = {order: fields.mapped(partial(_moment, order=order), _ISO_TYPES[-1]) for order in orders}
    moments = fields.either("date_order", readings, "a date in the order {}")
    if not some(fields.matching(".*:.*")):
        return moments.cast(pa.date32())
    zoned = fields.matching(r"(?i).*:.*(?:z|utc|gmt|[+-][\d:]+)")
    if not some(zoned):
        return moments.cast(pa.timestamp("us"))
    if not fields.bound or fields.bound.kind != "instant":  # There, a time without an offset is in UTC.
        fields.require(zoned, "a time with an offset, as others in the column are")
    return moments


def as_timestamps(fields: Fields) -> pa.ChunkedArray:
    moments = as_moments(fields)
    return moments.cast(pa.timestamp("us")) if pa.types.is_date(moments.type) else moments


def as_dates(fields: Fields) -> pa.ChunkedArray:
    moments = as_timestamps(fields)
    fields.require(pc.equal(moments, pc.floor_temporal(moments, unit="day")), "a date without a time")
    return moments.cast(pa.date32())


def _moment(text: str, order: str) -> datetime | None:
    if not (parts := re.fullmatch(MOMENT, text.lower())):
        return None
    day, hour, rest, half, zone = parts.groups("")
    numbers = re.findall(r"\d+", day)
    if name := re.search(_MONTH, day):
        order, numbers = "mdy", [str(_MONTH_NUMBERS[name[0].rstrip(".")]), *numbers]
    elif len(numbers[0]) == 4:
        order = "ymd"
    year, month, day = (numbers[order.index(part)] for part in "ymd")
    century = "" if len(year) == 4 else "20" if int(year) < 69 else "19"  # As POSIX has it.
    hours = int(hour) % 12 + 12 * (half == "pm") if half else int(hour or 0)
    offset = zone if zone.startswith(("+", "-")) else "Z"
    with suppress(ValueError):
        return datetime.fromisoformat(f"{century}{year:0>2}-{month:0>2}-{day:0>2}T{hours:02}:{rest or '00'}{offset}")
    return None
