"""Parse vectors as pgvector, JSON, Postgres arrays, Python, NumPy, PyTorch and R print them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knn_pg._inputs.fields import Fields, every, share, some

_MISSING = r"(?i:[+-]?nan|na|null|none)"
_ELEMENT = rf"(?:[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|(?i:[+-]?inf(?:inity)?)|{_MISSING})"
# One separator throughout, or the decimal commas of [1,5 2,5] would give four elements.
_ELEMENTS = "|".join(rf"{_ELEMENT}(?:{separator}{_ELEMENT})*" for separator in (r"\s*,\s*", r"\s*;\s*", r"\s+"))
_VECTOR = rf"\[\s*(?:{_ELEMENTS})?\s*\]"
_NUMERIC_LIST = rf"\[\s*(?:(?:{_ELEMENT}|\.\.\.)(?:[\s,;]+(?:{_ELEMENT}|\.\.\.))*)?\s*\]"
# Applied in order, they reduce each notation to square brackets.
_REWRITES = (
    (r"(?s)^(?:np\.)?(?:array|tensor)\((\[.*\])(?:,[^\[\]]*)?\)$", r"\1"),
    (r"np\.\w+\(([^()]*)\)", r"\1"),
    (r"^\[\s*(\[[^\[\]]*\])\s*\]$", r"\1"),
    (r"(?s)^\{(.*)\}$", r"[\1]"),
    # A space, or a point on both sides of the comma, distinguishes a tuple from the negative amount (1,200.5).
    (r"(?s)^c?\((.*,\s.*|.*\..*,.*\..*)\)$", r"[\1]"),
)
_OPENING = r"^(?:[\[{]|c?\(|(?:np\.)?(?:array|tensor)\()"
_MAX_EXACT_INTEGER = 2**24  # In float32.


def is_vector_column(fields: Fields) -> bool:
    """Whether most values are lists of numbers, other than bins such as (0, 5] and integer sets such as {1,2}."""
    if share(pc.match_substring_regex(fields.text, _OPENING)) < 0.5 or some(fields.matching(r"\(.*\]|\[.*\)")):
        return False
    normalized = _normalize_brackets(fields)
    is_list = normalized.matching(_NUMERIC_LIST)
    if share(is_list) < 0.5 or not some(pc.and_(is_list, pc.match_substring_regex(fields.text, r"\d"))):
        return False
    is_integer_set = every(fields.matching(r"\{[-\d,\s]*\}"))
    return not is_integer_set or len(pc.count_substring(fields.text, ",").unique().drop_null()) == 1


def infer_vectors(fields: Fields) -> pa.ChunkedArray:
    """Like `parse_vectors`, but reject lists of integers that float32 would round, which are likely identifiers."""
    vectors = parse_vectors(fields)
    if (pc.max(pc.abs(pc.list_flatten(vectors))).as_py() or 0) >= _MAX_EXACT_INTEGER:
        has_long_integer = pc.match_substring_regex(fields.text, r"\d{8}")
        is_rounded = pc.and_not(has_long_integer, pc.match_substring(fields.text, "."))
        fields.require(pc.invert(is_rounded), "exact in a vector's single precision", suggested_type="tags")
    return vectors


def parse_vectors(fields: Fields) -> pa.ChunkedArray:
    """Return fixed-size lists of float32. A vector without any number, such as [] or [nan, nan], is null."""
    normalized = _normalize_brackets(fields)
    is_abbreviated = pc.match_substring(normalized.text, "...")
    fields.require(pc.invert(is_abbreviated), "a whole vector: '...' replaces elements. Export it with .tolist()")
    fields.require(normalized.matching(_VECTOR), "a vector such as [1,2,3]")
    text = pc.utf8_trim(normalized.text, "[] \t\r\n\f")
    text = pc.if_else(pc.match_substring_regex(text, r"(?i)\d|inf"), text, None)
    is_finite = pc.invert(pc.match_substring_regex(text, r"[nN]"))  # Every spelling of NaN, NULL and infinity has one.
    fields.require(is_finite, "a vector of finite numbers")
    has_whitespace = some(pc.match_substring_regex(text, r"[\s;]"))
    lists = pc.split_pattern(pc.replace_substring_regex(text, r"[\s,;]+", ",") if has_whitespace else text, ",")
    lengths = pc.list_value_length(lists)
    length = lengths.drop_null()[0].as_py() if some(lengths.is_valid()) else 1
    if not every(has_length := pc.equal(lengths, length)):
        suggested_type = None if fields.bound or some(pc.match_substring(text, ".")) else "tags"
        fields.require(has_length, f"a vector of {length} numbers, as the first is", suggested_type=suggested_type)
    return lists.cast(pa.list_(pa.float32())).cast(pa.list_(pa.float32(), length))


def nullify_empty_vectors(lists: pa.ChunkedArray) -> pa.ChunkedArray:
    """Replace with null each list of floats that is empty or holds only NaN and null."""
    array = lists.combine_chunks()
    is_number = pc.invert(pc.list_flatten(array).is_null(nan_is_null=True))
    if every(is_number) and every(pc.greater(pc.list_value_length(array), 0)):
        return lists
    has_number = np.zeros(len(array), bool)
    has_number[np.asarray(pc.list_parent_indices(array).filter(is_number))] = True
    return lists.take(pa.array(np.arange(len(array)), mask=~has_number))


def _normalize_brackets(fields: Fields) -> Fields:
    text = fields.text
    if not every(fields.matching(r"\[[^\[(]*")):
        for pattern, replacement in _REWRITES:
            text = pc.replace_substring_regex(text, pattern, replacement)
    return fields.holding(text)
