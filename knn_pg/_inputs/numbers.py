"""Numbers as people write them."""

from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from knn_pg._inputs.fields import Fields, Strays, every, share, some
from knn_pg.errors import InvalidInput

_EXPONENT = r"(?:[eE][+-]?\d+)?"
_SPACERS = " '\u2019\u00a0\u202f"
_OTHER_MARK = {".": ",", ",": "."}
_SYMBOL = "[$€£¥%]"
_CODE = r"0\d[\d.-]*|\+\d{8,}"  # Postcodes and telephone numbers, which a number would not give back.
_MAX_DIGITS = 76  # Of an Arrow decimal.


def _written_with(mark: str) -> str:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{_OTHER_MARK[mark]}{_SPACERS}]\d{{3}})+"
    return rf"[+-]?(?:(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+){_EXPONENT}|(?i:inf|infinity))"


_PLAIN = rf"-?(?:0|[1-9]\d*)(?:\.\d+)?{_EXPONENT}"
_TWOFOLD = r"[+-]?[1-9]\d?\d?[{}]\d\d\d" + _EXPONENT  # With such a mark, as 1.234 is.
_WRITTEN = {mark: _written_with(mark) for mark in _OTHER_MARK}
_NUMBER = "|".join(_WRITTEN.values())
_UNIT = r"(?:[\pL°][\pL/²³°]*\.?|\p{Sc})"
_CURRENCY = r"(?:[A-Z]{0,2}\p{Sc}|(?:USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|NOK|SEK|DKK|[kK]r\.?|Rs\.?)\pZ)"
_WITH_UNIT = rf"^(?P<prefix>{_CURRENCY})?\pZ?(?P<amount>{_NUMBER})\pZ?(?P<suffix>{_UNIT})?$"
_FULLWIDTH_NUMBER = r"[\d.,+\-\x{ff0b}-\x{ff0e}\x{ff10}-\x{ff19}]+"


def are_plain(fields: Fields) -> bool:
    """The usual column, settled in one pass: nothing but numbers as programs write them."""
    conventions = fields.conventions
    if not every(fields.matching(_PLAIN)):
        return False
    if known := conventions.options.decimal or (conventions.separator == "," and "."):
        return known == "."
    twofold = fields.matching(_TWOFOLD.format("."))
    if pointed := some(pc.and_not(pc.match_substring(fields.text, "."), twofold)):
        conventions.ways["decimal"].add(".")
    return (pointed and not fields.bound) or not some(twofold)


def meant_as_numbers(fields: Fields) -> bool:
    """Whether this is a column of numbers, be it with stray text, and not text that has some digits."""
    fields = _undressed(fields)
    has_decimals = some(fields.matching(r"-?(?:0|[1-9]\d*)[.,]\d+"))
    if some(fields.matching(_CODE)) and not has_decimals:
        return False
    is_number = fields.matching(_NUMBER)
    if _find_dominant_unit(fields):
        return True
    if not some(is_number):
        return False
    if share(is_number) >= 0.9 or every(fields.matching(rf"\(?{_SYMBOL}?(?:{_NUMBER}) ?{_SYMBOL}?[-)]?")):
        return True
    few_strays = _distinct(fields.text.filter(pc.invert(is_number))) <= 3
    if share(is_number) >= 0.5:
        return few_strays or has_decimals
    return few_strays and _distinct(fields.text.filter(is_number)) >= 10


def as_numbers(fields: Fields) -> pa.ChunkedArray:
    standard = _standard(fields)
    if some(padded := fields.matching(_CODE)):
        raise InvalidInput(
            f"{fields.first(padded)}, which would lose its start as a number.",
            "Pass {} to drop that" + ("." if fields.bound else ", or {} to keep it."),
            fields.conventions.typed_as("number", fields.name),
            fields.conventions.typed_as("text", fields.name),
        )
    return narrowest(standard)


def as_quantities(fields: Fields) -> pa.ChunkedArray:
    """For a query, where 01 is 1 and nothing is stored."""
    return narrowest(_standard(fields))


def as_floats(fields: Fields) -> pa.ChunkedArray:
    return _floats(_standard(_strip_notation(fields)))


def as_decimals(fields: Fields) -> pa.ChunkedArray:
    return _exact(_standard(_strip_notation(fields)))


def as_integers(fields: Fields) -> pa.ChunkedArray:
    fields = _standard(_strip_notation(fields))
    fields.require(fields.matching(r"-?\d+(?:\.0*)?"), "a whole number")
    return narrowest(fields.holding(pc.replace_substring_regex(fields.text, r"\.0*$", "")))


def _distinct(values: pa.ChunkedArray) -> int:
    return int(pc.count_distinct(values).as_py())


def explain_invalid_numbers(fields: Fields, failure: Strays) -> Strays:
    """Return `failure`, or a more specific one if the column has units or accounting signs."""
    stripped = _undressed(_strip_notation(fields))
    if every(stripped.matching(_NUMBER)) and not every(_undressed(fields).matching(_NUMBER)):
        suggested_type = "integer" if every(stripped.matching(r"-?\d+")) else "number"
        return Strays(fields, failure.chosen, "a plain number", None, suggested_type)
    if unit := _find_dominant_unit(fields):
        has_other_unit = pc.and_(fields.text.is_valid(), pc.not_equal(_split_units(fields)[1], unit).fill_null(True))
        if some(has_other_unit):
            return Strays(fields, has_other_unit, f"a number in {unit.strip()!r}, as most of the column is", None)
    return failure


def has_number_with_unit(fields: Fields) -> bool:
    return some(fields.matching(rf"{_CURRENCY}?\pZ?(?:{_NUMBER})\pZ?(?:{_UNIT}|%)|{_CURRENCY}\pZ?(?:{_NUMBER})"))


def _split_units(fields: Fields) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
    """Return each field's amount and its unit in the singular. Both are null unless it is a number with a unit."""
    parts = pc.extract_regex(fields.text, _WITH_UNIT)
    prefix, amounts, suffix = (pc.struct_field(parts, name) for name in ("prefix", "amount", "suffix"))
    units = pc.replace_substring_regex(pc.binary_join_element_wise(prefix, suffix, ""), r"^(\pL{3,})s$", r"\1")
    has_unit = pc.not_equal(units, "")
    return pc.if_else(has_unit, amounts, None), pc.if_else(has_unit, units, None)


def _find_dominant_unit(fields: Fields) -> str | None:
    """Return the unit of 90% of the fields. A few whole amounts, such as 36 months and 60 months, are categories."""
    if share(fields.matching(rf"[-+.]?\d.*\D|{_CURRENCY}.*")) < 0.9:  # Much faster than the extraction.
        return None
    amounts, units = _split_units(fields)
    unit_counts = pc.value_counts(units.drop_null()).to_pylist()
    dominant = max(unit_counts, key=lambda each: each["counts"], default=None)
    if not dominant or dominant["counts"] < 0.9 * (len(fields.text) - fields.text.null_count):
        return None
    is_quantity = _distinct(amounts) >= 10 or some(pc.match_substring_regex(amounts, "[.,]"))
    return dominant["values"] if is_quantity else None


def _strip_notation(fields: Fields) -> Fields:
    """For a declared numeric type: read (5) and 5- as -5, and remove the column's unit if it has only one."""
    if every(fields.matching(_NUMBER)):
        return fields
    fields = fields.holding(pc.replace_substring_regex(fields.text, r"^\((.*\d.*)\)$|^(.*\d)-$", r"-\1\2"))
    amounts, units = _split_units(fields)
    is_currency = every(fields.holding(units).matching(_CURRENCY))
    if _distinct(units) != 1 or (some(fields.matching(_NUMBER)) and not is_currency):  # 5k beside 300 is not 5.
        return fields
    return fields.holding(pc.coalesce(amounts, fields.text))


def _undressed(fields: Fields) -> Fields:
    """Convert to ASCII, and remove a currency or percent sign. In a new column, every field must have that sign."""
    text = pc.replace_substring(fields.text, "\u2212", "-")
    if some(pc.match_substring_regex(text, r"[\x{ff10}-\x{ff19}]")):
        text = pc.if_else(fields.matching(_FULLWIDTH_NUMBER), pc.utf8_normalize(text, "NFKC"), text)
    for symbol in _SYMBOL.strip("[]"):
        if (some if fields.bound else every)(pc.match_substring(text, symbol)):
            text = pc.replace_substring_regex(text, rf"^(-?)[{symbol}]\pZ?|\pZ?[{symbol}]$", r"\1")
    return fields.holding(text)


def _standard(fields: Fields) -> Fields:
    """The same numbers with a decimal point and nothing between thousands."""
    fields, separator = _undressed(fields), fields.conventions.separator

    def read(mark: str) -> pa.ChunkedArray:
        text = pc.if_else(fields.matching(_WRITTEN[mark]), fields.text, None)
        return pc.replace_substring(
            pc.replace_substring_regex(text, rf"^\+|[{_OTHER_MARK[mark]}{_SPACERS}]", ""), ",", "."
        )

    # Semicolons go with decimal commas. Elsewhere 1.234 is as programs write it, unless the column is of integers.
    pointed = fields.bound and separator != ";" and not fields.bound.is_integer
    usual = "." if separator == "," or (pointed and not some(fields.matching(_TWOFOLD.format(",")))) else ""
    readings = {mark: read(mark) for mark in fields.conventions.options.decimal or _WRITTEN}
    return fields.holding(fields.either("decimal", readings, "a number with {!r} as its decimal mark", usual))


def narrowest(fields: Fields) -> pa.ChunkedArray:
    """Integers if all are, else floats, unless those would change an integer."""
    with suppress(pa.ArrowInvalid):
        return fields.text.cast(pa.int64())
    values = _floats(fields)
    too_long = pc.greater_equal(pc.abs(values), 2.0**53)
    if some(too_long) and some(pc.and_(too_long, fields.matching(r"-?\d+"))):
        return _exact(fields)
    return values


def _floats(fields: Fields) -> pa.ChunkedArray:
    values = fields.text.cast(pa.float64())
    if some(pc.is_inf(values)):
        fields.require(pc.or_(pc.is_finite(values), fields.matching(r"\D+")), "within a number's range")
    return values


def _exact(fields: Fields) -> pa.ChunkedArray:
    fields.require(fields.matching(r"-?[\d.]+(?:[eE][+-]?\d\d?)?"), "a number that can be kept exactly")

    def part(pattern: str, default: str) -> pa.ChunkedArray:
        return pc.struct_field(pc.extract_regex(fields.text, pattern), 0).fill_null(default)

    exponent = part(r"[eE]\+?(?P<exponent>.+)", "0").cast(pa.int32())
    before = pc.add(pc.utf8_length(part(r"^-?(?P<whole>\d*)", "")), exponent)
    after = pc.subtract(pc.utf8_length(part(r"\.(?P<fraction>\d*)", "")), exponent)
    scale = max(pc.max(after).as_py(), 0)
    fields.require(pc.less_equal(before, _MAX_DIGITS - scale), f"a number within {_MAX_DIGITS} digits")
    return fields.text.cast(pa.decimal256(_MAX_DIGITS, scale))
