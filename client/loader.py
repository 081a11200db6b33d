"""Installed as knn_pg.py, this puts the client's part of the package in its own place.

So the two distributions share no module, and removing one leaves the other whole. Where both are installed, Python
prefers the complete package's folder to this file.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


class LeftOut:
    """Asked last, for a module that nobody has found."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name.startswith("knn_pg."):
            raise package.NotInstalled.needed_by("This")


spec = PathFinder.find_spec("knn_pg", [os.path.join(os.path.dirname(__file__), "knn_pg_client")])
package = sys.modules["knn_pg"] = module_from_spec(spec)
spec.loader.exec_module(package)
sys.meta_path.append(LeftOut)

if __name__ == "__main__":
    from knn_pg.__main__ import main

    sys.exit(main())
