"""Ask the server whether it takes connections, without the cost of importing a driver."""

import socket
import struct
from typing import Literal

from knn_pg._embedded.paths import DATABASE, USER, Paths

_PROTOCOL_3 = 3 << 16
_LOGIN = f"user\0{USER}\0database\0{DATABASE}\0\0".encode()
_STARTUP = struct.pack("!ii", 8 + len(_LOGIN), _PROTOCOL_3) + _LOGIN
_TERMINATE = b"X" + struct.pack("!i", 4)
_CANNOT_CONNECT_NOW = b"\0C57P03\0"


def state(paths: Paths) -> Literal["ready", "busy", "down"]:
    """A busy server is starting, recovering or stopping."""
    try:
        # Without its pid file, whatever answers is left over from a home that was deleted.
        if not (paths.pid_file.exists() and paths.socket_is_private()):
            return "down"
        reply = _log_in_and_out(paths)
    except TimeoutError, BlockingIOError, ConnectionResetError, BrokenPipeError:
        return "busy"
    except OSError:
        return "down"
    return "busy" if not reply or _CANNOT_CONNECT_NOW in reply else "ready"


def _log_in_and_out(paths: Paths) -> bytes:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(10)
        connection.connect(str(paths.socket))
        connection.sendall(_STARTUP + _TERMINATE)
        return connection.recv(4096)
