"""The knn-pg command. Whatever is slow to import is imported by the command that needs it."""

import io
import os
import sys
from collections.abc import Sequence


def main(args: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    if args is None and sys.getfilesystemencoding() == "ascii" and not "".join(sys.argv).isascii():
        # Only the interpreter's UTF-8 mode decodes both the values and the paths among the arguments.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Redirected output is data, which must not depend on the locale. A terminal keeps its own encoding.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    try:
        from knn_pg.cli.app import run

        return run(sys.argv[1:] if args is None else args)
    except KeyboardInterrupt:
        return 130
