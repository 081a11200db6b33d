"""`python -m knn_pg` is `knn-pg`."""

import sys

from knn_pg import cli
from knn_pg.errors import NotInstalled


def main() -> int:
    try:
        return cli.main()
    except NotInstalled as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
