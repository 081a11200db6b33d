"""Parse a libpq connection string or a SQLAlchemy URL. No error here may contain the password."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from knn_pg.errors import InvalidInput

ESCAPING_HINT = "In a URL, write a password's @ as %40, its / as %2F and its % as %25."

_DRIVER_SCHEME = re.compile(r"postgres(?:ql)?\+\w+://")
_USER_INFO = re.compile(r"(?P<user>[^:/]*)(?::(?P<password>[^@]*))?@")
_HOST_AND_PORT = re.compile(r"([^:]*):(\d*)")
# Query parameters of asyncpg and pg8000, by their libpq keyword.
_LIBPQ_KEYWORDS = {"database": "dbname", "ssl": "sslmode", "timeout": "connect_timeout"}
# These configure prepared statements, which knn_pg's own connections do not use.
_IGNORED_PARAMETERS = {"prepare_threshold", "prepared_statement_cache_size", "statement_cache_size"}


def parse_dsn(dsn: str) -> dict[str, Any]:
    """Return the libpq connection parameters of `dsn`. Raise `InvalidInput` if it is malformed."""
    # The suppressed errors quote the DSN, so they must not become the context of ours.
    with suppress(psycopg.Error, UnicodeError):
        scheme = _DRIVER_SCHEME.match(dsn)
        parameters = _parse_sqlalchemy_url(dsn[scheme.end() :]) if scheme else conninfo_to_dict(dsn)
        # Part of an unescaped password is parsed as the host or the port, and would be sent to a name server.
        hosts, ports = (str(parameters.get(keyword, "")) for keyword in ("host", "port"))
        if not re.search("(^|,)[^/,][^,]*@", hosts) and re.fullmatch("[0-9, ]*", ports):
            return parameters
    raise InvalidInput(
        "The DSN cannot be read. Write it as postgresql://user:password@host:5432/db, with only those parameters that"
        f" libpq has. {ESCAPING_HINT}"
    )


def convert_to_libpq_dsn(dsn: str) -> str:
    """Return `dsn` in a form that libpq's programs accept."""
    return make_conninfo(**parse_dsn(dsn)) if _DRIVER_SCHEME.match(dsn) else dsn


def _parse_sqlalchemy_url(address: str) -> dict[str, Any]:
    """Parse the part after the scheme by SQLAlchemy's rules, which knn-pg-client must do without SQLAlchemy.

    Unlike libpq, it allows / in a password, decodes + in the query as a space, and takes `host=name:port` repeatedly.
    """
    parameters: dict[str, Any] = {}
    if user_info := _USER_INFO.match(address):
        parameters = {keyword: unquote(value) for keyword, value in user_info.groupdict().items() if value}
        address = address[user_info.end() :]
    location, _, query = address.partition("?")
    # The empty user keeps libpq from reading the remainder of a password with an @ as the user.
    parameters |= conninfo_to_dict(f"postgresql://@{location}")
    hosts, ports = [], []
    for name, value in parse_qsl(query):
        if name == "unix_sock":
            name, value = "host", value.replace("/.s.PGSQL.", ":")
        if name == "host":
            host, port = match.groups() if (match := _HOST_AND_PORT.fullmatch(value)) else (value, "")
            hosts.append(host)
            ports.append(port)
        elif name not in _IGNORED_PARAMETERS:
            parameters[_LIBPQ_KEYWORDS.get(name, name)] = value
    if hosts:
        parameters["host"] = ",".join(hosts)
    if any(ports):
        parameters["port"] = ",".join(ports)
    return conninfo_to_dict(make_conninfo("", **parameters))  # Rejects a keyword that libpq does not have.
