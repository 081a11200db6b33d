"""Under row-level security, a fit that can reveal hidden rows requires `shared_fit=True`."""

from collections.abc import Iterable
from dataclasses import replace

from knn_pg._db.steps import Steps, literal, value
from knn_pg._recipe.recipe import Recipe
from knn_pg.errors import InvalidInput, Option

_FIND_PROTECTED_TABLE = "SELECT min(relation::regclass::text) FROM knn._find_secured_relations($1::regclass) relation"


def restrict_new_recipe(recipe: Recipe) -> Steps[Recipe]:
    """Reject options that require `shared_fit`, and exclude them from the candidates of `auto`."""
    if (table := (yield from _find_protected_table(recipe))) is None:
        return recipe
    if option := recipe.revealing_option:
        raise InvalidInput(
            _describe_leak(table),
            "Leave out {}, or pass {} to share that fit with every role that can search the model.",
            option,
            Option("shared_fit", True),
        )
    return replace(recipe, restricted_auto=bool(recipe.chosen))


def check_tuning_candidates(recipe: Recipe, candidates: Iterable[Recipe]) -> Steps[None]:
    """Reject `tune(apply=True)` if any candidate requires `shared_fit`, so that the error does not depend on scores."""
    option = next((each.revealing_option for each in candidates if each.revealing_option), None)
    if option and (table := (yield from _find_protected_table(recipe))):
        statement = f"SELECT knn.share_fit({literal(recipe.name)})".replace("{", "{{").replace("}", "}}")
        raise InvalidInput(
            _describe_leak(table),
            f"Tune without {{}}, or share that fit with every role: create the model with {{}}, or run: {statement};",
            option,
            Option("shared_fit", True),
        )


def _find_protected_table(recipe: Recipe) -> Steps[str | None]:
    """Return a table with row-level security that the model reads, or None if there is none or the fit is shared."""
    return None if recipe.shared_fit else (yield from value(_FIND_PROTECTED_TABLE, recipe.table))


def _describe_leak(table: str) -> str:
    return f"Table {table} has row-level security, and this fit would reveal values or labels of hidden rows."
