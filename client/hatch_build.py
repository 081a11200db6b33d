"""The client is each module of knn_pg that can do without the complete package's libraries."""

import ast
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# psycopg is installed with the client. The others are imported only for a caller who passes their connections.
AT_HAND = {*sys.stdlib_module_names, "knn_pg", "psycopg", "psycopg2", "asyncpg"}
# Inside a function, these are imported only for objects of theirs that were passed, or to draw.
ON_DEMAND = {"matplotlib", "numpy", "sqlalchemy"}


class ClientFiles(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root)
        source = here if (here / "knn_pg").is_dir() else here.parent  # An sdist holds its own copy.
        package, sql = source / "knn_pg", source / "sql"
        into = "knn_pg_client/knn_pg" if self.target_name == "wheel" else "knn_pg"
        for file in [package / "py.typed", *filter(is_light, sorted(package.rglob("*.py")))]:
            build_data["force_include"][str(file)] = f"{into}/{file.relative_to(package).as_posix()}"
        build_data["force_include"][str(sql)] = f"{into}/sql" if self.target_name == "wheel" else "sql"


def is_light(module: Path) -> bool:
    tree = ast.parse(module.read_bytes())
    tree.body = [each for each in tree.body if not is_for_checkers(each)]
    return libraries(tree.body) <= AT_HAND and libraries(ast.walk(tree)) <= AT_HAND | ON_DEMAND


def is_for_checkers(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "TYPE_CHECKING"


def libraries(nodes: Iterable[ast.AST]) -> set[str]:
    modules = []
    for node in nodes:
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules.append(node.module)
    return {name.partition(".")[0] for name in modules}
