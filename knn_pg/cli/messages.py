"""Errors as a user of the shell should read them."""

import json
import re
import shlex

from knn_pg.errors import Option

_PASSWORD = re.compile(r"(://[^\s:/@]*:)\S+(?=@)|(password=)[^\s&]+")
_PLAIN = re.compile(r"\w(?:[\w .-]*\w)?")


def as_flag(option: Option) -> str:
    """What to type for it, such as --missing skip."""
    flag = "--" + option.name.replace("_", "-")
    if option.value is None or option.value is True:
        return flag
    if option.value is False:
        return f"--no-{flag[2:]}"
    typed = _as_typed(option.value)
    # A bare mark would be taken for the sentence's own.
    return f"{flag} '{typed}'" if typed in (".", ",") else f"{flag} {shlex.quote(typed)}"


def without_passwords(message: str) -> str:
    """A DSN that was typed in the wrong place comes back as an unknown name."""
    return _PASSWORD.sub(r"\1\2***", message)


def _as_typed(value: object) -> str:
    """JSON keeps whole a name that holds a comma, a quote or the like."""
    if isinstance(value, dict) and all(_PLAIN.fullmatch(str(each)) for each in (*value, *value.values())):
        return ",".join(f"{name}={each}" for name, each in value.items())
    if isinstance(value, list) and value and all(_PLAIN.fullmatch(str(each)) for each in value):
        return ",".join(map(str, value))
    return json.dumps(value) if isinstance(value, dict | list) else str(value)
