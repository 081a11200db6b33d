"""Parse times of day and durations."""

import re
from datetime import timedelta

import pyarrow as pa
import pyarrow.compute as pc

from knn_pg._inputs.fields import Fields, every, share, some

_MERIDIEM = r"\pZ?[ap]\.?m\.?"
_MINUTES_AND_SECONDS = r"[0-5]\d(?::[0-5]\d(?:[.,]\d+)?)?"
# The spellings from which the type is inferred. The day count is how Python, pandas and Postgres print a duration.
TIME_PATTERN = (
    rf"(?i:(?:-?\d+ days?,? )?[-+]?\d+:{_MINUTES_AND_SECONDS}|\d\d?(?:[:.]{_MINUTES_AND_SECONDS})?{_MERIDIEM})"
)
# A column that is declared a time also takes 18.05.10, 18h05 and 1805, which could otherwise be dates or numbers.
_TIME_OF_DAY = re.compile(
    r"(\d\d?)(?:([:.h]|(?<=\d\d))([0-5]\d)(?:\2([0-5]\d(?:[.,]\d+)?))?|(?=\s?[ap]))(?:\s?([ap])\.?m\.?)?", re.I
)
_DURATION = re.compile(r"(?:(-?\d{1,6}) days?,? ?)?(?:([-+]?)(\d{1,8}):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?)?", re.I)
_DAY = timedelta(days=1)


def is_time_column(fields: Fields) -> bool:
    """Whether most values are times or durations. Ratios such as 1:50 and 1:200 are text."""
    return share(fields.matching(TIME_PATTERN)) >= 0.5 and not some(fields.matching(r"\d+:(?:\d|[6-9]\d|\d{3,})"))


def has_only_times_of_day(fields: Fields) -> bool:
    return _parse_times_of_day(fields).null_count == fields.text.null_count


def parse_times_or_durations(fields: Fields) -> pa.ChunkedArray:
    """Return times of day if all values are within one day, else durations."""
    is_duration = pc.and_(_parse_durations(fields).is_valid(), _parse_times_of_day(fields).is_null())
    if some(pc.and_(is_duration, pc.invert(fields.matching(r"[-+]?\d+:\d\d")))):
        return parse_durations(fields)
    expected = "a time of day. As an interval, it is read as hours and minutes"
    fields.require(pc.invert(is_duration), expected, suggested_type="interval")
    fields.require(fields.matching(TIME_PATTERN), "a time of day")
    return parse_durations(fields) if _has_end_of_day(_parse_times_of_day(fields)) else parse_times(fields)


def parse_times(fields: Fields) -> pa.ChunkedArray:
    """Return `time64` values, or text for an existing column if a value is 24:00, which only Postgres can represent."""
    offsets = _parse_times_of_day(fields)
    fields.require(pc.or_(fields.text.is_null(), offsets.is_valid()), "a time of day")
    if _has_end_of_day(offsets):
        if fields.bound:
            return normalize_times(fields)
        fields.require(pc.less(offsets, pa.scalar(_DAY)), "a time before 24:00", suggested_type="interval")
    return offsets.cast(pa.int64()).cast(pa.time64("us"))


def normalize_times(fields: Fields) -> pa.ChunkedArray:
    """Rewrite each time of day as H:MM:SS. Other text is left for Postgres to parse."""

    def format_time(text: str) -> str:
        offset = _parse_time_of_day(text)
        return text if offset is None else "24:00:00" if offset == _DAY else str(offset).zfill(8)

    return fields.mapped(format_time, pa.string())


def parse_durations(fields: Fields) -> pa.ChunkedArray:
    durations = _parse_durations(fields)
    fields.require(pc.or_(fields.text.is_null(), durations.is_valid()), "a duration such as 26:30:00")
    return durations


def _has_end_of_day(offsets: pa.ChunkedArray) -> bool:
    return not every(pc.less(offsets, pa.scalar(_DAY)))


def _parse_times_of_day(fields: Fields) -> pa.ChunkedArray:
    return fields.mapped(_parse_time_of_day, pa.duration("us"))


def _parse_durations(fields: Fields) -> pa.ChunkedArray:
    return fields.mapped(_parse_duration, pa.duration("us"))


def _parse_time_of_day(text: str) -> timedelta | None:
    """Return the offset from midnight, up to 24:00 inclusive."""
    if not (match := _TIME_OF_DAY.fullmatch(text)):
        return None
    hour_text, _, minutes, seconds, meridiem = match.groups("")
    hours = int(hour_text)
    if meridiem:
        if hours > 12:
            return None
        hours = hours % 12 + 12 * (meridiem.lower() == "p")
    offset = _build_timedelta(hours, minutes, seconds)
    return offset if offset <= _DAY else None


def _parse_duration(text: str) -> timedelta | None:
    if not (match := _DURATION.fullmatch(text)):
        return _parse_time_of_day(text) if text[-1:].lower() in "m." else None
    days, sign, hours, minutes, seconds = match.groups("")
    clock_part = _build_timedelta(int(hours or 0), minutes, seconds)
    return timedelta(days=int(days or 0)) + (-clock_part if sign == "-" else clock_part)


def _build_timedelta(hours: int, minutes: str, seconds: str) -> timedelta:
    return timedelta(hours=hours, minutes=int(minutes or 0), seconds=float(seconds.replace(",", ".") or 0))
