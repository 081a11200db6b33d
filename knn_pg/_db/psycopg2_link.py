"""Reading requests on a psycopg2 connection."""

from typing import Any

import psycopg2
from psycopg2 import extensions

from knn_pg._db.links import Link, diagnosed, translated
from knn_pg._db.packing import packed, unpacked
from knn_pg._db.steps import SAVEPOINT, InTransaction, Query, Request


class Psycopg2Link(Link):
    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self._cursor: Any = None
        self._owes_savepoint = False  # It goes with the next statement, to save a round trip.

    def encoding(self) -> str | None:
        return self.connection.get_parameter_status("client_encoding")

    def in_transaction(self) -> bool:
        return super().in_transaction() or self._is_in_with_block()

    def _is_in_with_block(self) -> bool:
        """Inside `with connection`, the next statement begins a transaction even in autocommit mode.

        psycopg2 exposes that state only by refusing a second entry. On an idle connection, entering sends nothing.
        """
        try:
            with self.connection:
                return False
        except psycopg2.ProgrammingError:
            return True

    def perform(self, request: Request) -> Any:
        if isinstance(request, InTransaction):
            return self.in_transaction()
        text, _, gives_rows = packed(request, "psycopg2", binds=False)
        if self._owes_savepoint:
            self._owes_savepoint = False
            # The server reads the whole message first, so the savepoint would not cover a fault in its text.
            # A caller's own SQL is never binary, and ASCII is in every encoding.
            if isinstance(request, Query) and request.binary and text.isascii():
                text = f"{SAVEPOINT.text}; {text}"
            else:
                self._execute(SAVEPOINT.text)
        if request is SAVEPOINT:
            self._owes_savepoint = True
        else:
            self._execute(text)
        return unpacked(self._cursor.fetchall()) if gives_rows else []

    def _execute(self, text: str) -> None:
        if self._cursor is None:
            self._cursor = self.connection.cursor(cursor_factory=extensions.cursor)
            extensions.register_type(extensions.UNICODEARRAY, self._cursor)  # It outranks those of the caller.
        self._cursor.execute(text.encode())  # As bytes: psycopg2 does not notice that we change the encoding.

    def translated(self, error: BaseException) -> BaseException:
        return diagnosed(error) if isinstance(error, psycopg2.Error) else translated(error)
