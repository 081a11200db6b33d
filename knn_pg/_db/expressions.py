"""SQL for the columns of any table that goes by the alias _s. For a model's own, the server writes it."""

from knn_pg._db.steps import identifier, literal
from knn_pg._recipe.recipe import Column

_PLAIN_TEXT = ("text", "padded", "caseless", "uuid", "bool")


def of(column: Column) -> str:
    return f"_s.{identifier(column.name)}"


def text(column: Column, value: str) -> str:
    """Spelled the same in every session."""
    exact = column.form in _PLAIN_TEXT or column.is_integer or column.type == "numeric"
    return f"{value}::text" if exact else f"knn._text({value})"


def without_domain(value: str) -> str:
    """In the type beneath, which a client knows."""
    return f"coalesce({value}, NULL)"


def amount(column: Column) -> str:
    """NaN where it is missing."""
    return f"CASE WHEN knn._present({of(column)}) THEN knn._amount({of(column)}) ELSE 'NaN' END"


def typed(column: Column, type: str, texts: str, what: str) -> str:
    """An array of `type` from one of texts that a user gave, or an error that names `what` and the column."""
    return f"(SELECT knn._typed({texts}::text[], NULL::{type}[], {literal(what)}, {literal(column.name)}))::{type}[]"


def key_type(key: Column) -> str:
    """What to cast given keys to. An integer too large for the column then finds nothing, instead of failing."""
    return "bigint" if key.is_integer else key.type
