"""Where one server keeps its files, and the address that it answers at."""

import hashlib
import os
import re
import stat
from pathlib import Path
from urllib.parse import quote

from knn_pg._embedded import account
from knn_pg.errors import ServerError

PORT = 5432  # Only names the socket file: nothing listens on the network.
USER = DATABASE = "postgres"
# A socket's path has about 100 bytes, and Postgres reads commas and quotes in it as syntax.
_FIT_FOR_A_SOCKET = re.compile(r"[A-Za-z0-9_./ -]{1,85}")


class Paths:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.folder = home / "server"
        self.data = self.folder / "data"
        self.pid_file = self.data / "postmaster.pid"
        self.log = self.folder / "server.log"
        self.control_lock = self.folder / "control.lock"
        self.data_lock = self.folder / "data.lock"
        self.name = "knn-pg-" + hashlib.sha256(b"%d:%b" % (os.geteuid(), bytes(home))).hexdigest()[:12]
        self.socket_folder = self._socket_folder()
        self.socket = self.socket_folder / f".s.PGSQL.{PORT}"

    @property
    def dsn(self) -> str:
        """Spells out each setting by which a PG variable could send a client elsewhere or turn it away."""
        address = f"host={quote(str(self.socket_folder))}&hostaddr=&port={PORT}"
        return f"postgresql://{USER}@/{DATABASE}?{address}&channel_binding=disable&gssencmode=disable"

    def make_folder(self) -> None:
        self.home.mkdir(0o700, parents=True, exist_ok=True)
        self.folder.mkdir(0o700, exist_ok=True)
        if self.folder.stat().st_uid != os.geteuid():
            raise ServerError(
                f"{self.folder} belongs to another user. Run as that user, or set KNN_PG_HOME to a folder of your own."
            )

    def make_socket_folder(self) -> None:
        self.socket_folder.mkdir(0o700, exist_ok=True)
        account.hand_over(self.socket_folder, account.server_id())
        if not self.socket_is_private():
            raise ServerError(
                f"{self.socket_folder} is open to other users or belongs to one, so the server's socket "
                "would not be private. Remove it, or set KNN_PG_HOME to another folder."
            )

    def socket_is_private(self) -> bool:
        """The folder is all that guards the server, which asks for no password."""
        found = self.socket_folder.lstat()
        closed = stat.S_ISDIR(found.st_mode) and not found.st_mode & 0o077
        return closed and found.st_uid == account.server_id()

    def _socket_folder(self) -> Path:
        # No variable such as TMPDIR has a say, so that the DSN is the same in every shell.
        if account.is_root():
            return Path("/run", self.name)
        inside = self.folder / "socket"
        return inside if _FIT_FOR_A_SOCKET.fullmatch(str(inside)) else Path("/tmp", self.name)
