"""A model as SQL that creates it on another database."""

import json
import re

from knn_pg._db.steps import Steps, value
from knn_pg._store import catalog

# One statement, because asyncpg and other clients that prepare each script accept no more. The quote has no tag and
# ends its line, because DbUp reads $tag$ as a placeholder, and Flyway and Liquibase read ${ as the start of one.
_SCRIPT = """\
-- A knn_pg model with its fit, written by knn-pg export. It needs the schema from knn-pg install.
-- On a large table, call knn.maintain() after the commit until it returns true, to finish the index.
SELECT knn.import($$
{}$$);
"""
_TEXT_OR_NUMBERS = re.compile(r'"(?:[^"\\]|\\.)*"|\[[-\d.,\s]*\]')
# Migration tools split scripts and fill in placeholders without parsing them, so a name keeps only what is harmless.
_UNSAFE = re.compile(r'\\.|\$(?=(?:or|and|not)"$)|([^\w ."+,<=>()\[\]-]|-(?=-))', re.ASCII)


def export(name: str) -> Steps[str]:
    yield from catalog.get(name)
    definition = yield from value("SELECT jsonb_pretty(knn._export($1))", name)
    return _SCRIPT.format(_TEXT_OR_NUMBERS.sub(_written, definition))


def _written(found: re.Match[str]) -> str:
    if found[0].startswith("["):
        return "".join(found[0].split()).replace(",", ", ")
    return _UNSAFE.sub(lambda each: _escaped(each[1]) if each[1] else each[0], found[0])


def _escaped(character: str) -> str:
    return f"\\u{ord(character):04x}" if character.isascii() else json.dumps(character)[1:-1]
