"""Validate user input before it is embedded or sent to the server."""

from collections.abc import Mapping
from typing import Any

from knn_pg._inputs.values import plain
from knn_pg.errors import InvalidInput


def normalize_value(value: Any, description: str) -> Any:
    """Convert `value` to JSON types, and check all its strings and keys. `description` names it in errors."""
    try:
        normalized = plain(value)
        _check_strings(normalized, description)
    except RecursionError:
        raise InvalidInput(f"{description} is nested too deeply or contains itself. Flatten it.") from None
    return normalized


def check_text(text: str, description: str) -> None:
    """Reject the code points that Postgres cannot store: NUL and surrogates."""
    if (index := text.find("\0")) >= 0:
        raise InvalidInput(f"{description} contains a NUL character at index {index} of {text[:60]!r}. Remove it.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidInput(
            f"{description} contains the lone surrogate {text[error.start]!r} at index {error.start} of {text[:60]!r},"
            " which UTF-8 cannot encode. Replace it, as with text.encode(errors='replace').decode()."
        ) from None


def reject_unknown_options(options: Mapping[str, Any], operation: str, supported: str) -> None:
    """LangChain passes **kwargs through. Ignoring a misspelled filter would widen the operation."""
    if options:
        raise InvalidInput(f"{operation} has no option {min(options)!r}. Supported options: {supported}.")


def _check_strings(value: Any, description: str) -> None:
    if isinstance(value, str):
        check_text(value, description)
    elif isinstance(value, dict | list):
        for element in (*value, *value.values()) if isinstance(value, dict) else value:
            _check_strings(element, description)
