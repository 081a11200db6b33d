"""The SQL that installs and upgrades knn_pg, put together from the files of sql/."""

import re
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# In the wheel the folder is inside the package; in a checkout it is beside it.
_SQL = _PACKAGE / "sql" if (_PACKAGE / "sql").is_dir() else _PACKAGE.parent / "sql"
_INCLUDE = re.compile(r"^-- include (\S+)\n", re.MULTILINE)
_END = "END $install$;\n"


def install_script() -> str:
    return _assembled(migrating=False).rstrip() + "\n"


def upgrade_statements(patient: bool = True) -> tuple[str, str]:
    """The upgrade, and the removal of what it replaced. Each is all or nothing."""
    script = _assembled(migrating=True).replace("_repairing boolean := true", "_repairing boolean := false")
    if not patient:
        script = script.replace("_attempts integer := 60", "_attempts integer := 2")
    upgrade, end, clearing = script.partition(_END)
    return upgrade + end, clearing


def _assembled(migrating: bool) -> str:
    def included(line: re.Match[str]) -> str:
        wanted = migrating or not line[1].startswith("migrations/")
        return "\n".join(path.read_text(encoding="utf-8") for path in sorted(_SQL.glob(line[1])) if wanted)

    return _INCLUDE.sub(included, (_SQL / "install.sql").read_text(encoding="utf-8"))
