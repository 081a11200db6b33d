"""From what people type to the values that Python takes."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from knn_pg._recipe.recipe import CompositeKey, Recipe, check_count
from knn_pg.errors import InvalidInput

_ITEM = re.compile(r'(?:^|,)((?:"[^"]*"|\[[^\]]*\]|\{[^}]*\}|[^,])*)')
_NAMED = re.compile(r"[^,=]+=")
_NEGATIVE = re.compile(r"-\.?\d")


def shielded(argument: str) -> str:
    """A space keeps a negative number from being read as an option."""
    return f" {argument}" if _NEGATIVE.match(argument) else argument


def unshielded(argument: str) -> str:
    return argument[1:] if argument.startswith(" ") and _NEGATIVE.match(argument, 1) else argument


def items(given: Iterable[str] | None) -> list[Any] | None:
    """A list, as a,b or repeated or JSON. Double quotes keep a comma inside an item."""
    if given is None:
        return None
    return [each for text in given for each in (_json(text) if _opens(text, "[") else filter(None, _split(text)))]


def mapping(given: Iterable[str] | None, empty: str | None = "") -> dict[str, Any] | None:
    """A mapping, as a=1,b=2 or repeated or JSON."""
    if given is None:
        return None
    found: dict[str, Any] = {}
    for text in given:
        for name, value in _json(text).items() if _opens(text, "{") else _pairs(text, empty):
            if found.get(name, value) != value:
                raise InvalidInput(f"{name!r} is given twice. Give it once.")
            found[name] = value
    return found


def word_or_mapping(given: Sequence[str] | None) -> Any:
    """Such as balanced, or spam=2,ham=1."""
    if given and len(given) == 1 and "=" not in given[0] and not _opens(given[0], "{"):
        return given[0]
    return mapping(given)


def word_or_weights(given: Sequence[str] | None) -> Any:
    found = word_or_mapping(given)
    return {name: number_or_word(each) for name, each in found.items()} if isinstance(found, dict) else found


def number_or_word(given: Any) -> Any:
    """What is no number stays as it is, for the method to accept (auto, loo) or refuse."""
    if not isinstance(given, str):
        return given
    try:
        return int(given) if given.strip().isdecimal() else float(given)
    except ValueError:
        return given


def counts(given: Iterable[str] | None) -> list[Any] | None:
    """Values of k, such as 1-30 or 1,3,5."""
    if given is None:
        return None
    found: list[Any] = []
    for each in items(given) or ():
        if ends := re.fullmatch(r"(\d+)(?:-|\.\.)(\d+)", str(each)):
            low, high = sorted(check_count("k", int(end)) for end in ends.groups())
            found += range(low, high + 1)
        else:
            found.append(number_or_word(each))
    return found


def keys(given: Sequence[str], recipe: Recipe) -> list[Any]:
    """As arguments. A comma may be part of a text key, so only numbers and composite keys are split at it."""
    if recipe.key.is_numeric or isinstance(recipe.key, CompositeKey):
        return key_list(given, recipe) or []
    return [unshielded(each) for each in given]


def key_list(given: Iterable[str] | None, recipe: Recipe) -> list[Any] | None:
    """As an option. The commas of a composite key are between its parts, so several are repeated or JSON."""
    if given is None or not isinstance(recipe.key, CompositeKey):
        return items(given)
    return [key for text in given if text.strip() for key in _composite_keys(text, recipe.key)]


def _composite_keys(text: str, key: CompositeKey) -> list[Any]:
    found = _json(text, parse_float=str) if _opens(text, "[") else _split(text)  # A decimal keeps every digit.
    found = found if all(isinstance(each, list) for each in found) else [found]
    if any(len(each) != len(key.parts) for each in found):
        form = ",".join(part.name for part in key.parts)
        raise InvalidInput(
            f"{text.strip()[:60]!r} does not fit the key, which has {len(key.parts)} parts. Type each key by itself"
            f" as {form}, or several as a JSON array of arrays."
        )
    return found


def key_names(given: Iterable[str] | None) -> Any:
    """One column's name, or a list of several."""
    names = items(given)
    return names[0] if names and len(names) == 1 else names


def is_json(given: Sequence[str]) -> bool:
    return _opens(given[0], "{") or (_opens(given[0], "[") and len(given) == len(_split(given[0])) == 1)


def row(given: Sequence[str]) -> Any:
    """JSON, name=value or values in order. They stay text, to be read as their column's type: 01234 keeps its zero."""
    if is_json(given):
        return _json(" ".join(given))
    if _NAMED.match(given[0]):
        return {name: each or None for name, each in (mapping(given) or {}).items()}
    return [each or None for text in given for each in _split(text.strip().removesuffix(",") if given[1:] else text)]


def _opens(text: str, bracket: str) -> bool:
    return text.lstrip().startswith(bracket)


def _json(text: str, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except ValueError as error:
        raise InvalidInput(
            f"{text[:60]!r} is not JSON: {error}. Put names and text in double quotes, and the whole in single ones."
        ) from None


def _pieces(text: str) -> list[str]:
    """Between the commas that are outside quotes and brackets."""
    return _ITEM.findall(f" {text}")


def _split(text: str) -> list[str]:
    return [_unquoted(each) for each in _pieces(text)]


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1].replace('""', '"') if len(text) > 1 and text[0] == text[-1] == '"' else text


def _pairs(text: str, empty: str | None = "") -> list[tuple[str, Any]]:
    pairs: list[list[str]] = []
    for piece in _pieces(text.removesuffix(",")):
        if "=" in piece:
            pairs.append(piece.split("=", 1))
        elif pairs:
            pairs[-1][1] += f",{piece}"  # As in city=Washington, DC.
        else:
            raise InvalidInput(f"{text.strip()!r} is not of the form NAME=VALUE. Give that, or a JSON object.")
    return [(_unquoted(name), _unquoted(value) if value.strip() else empty) for name, value in pairs]
