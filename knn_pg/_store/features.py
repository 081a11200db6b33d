"""From columns to features: each one's kind, length, scaling and weight."""

from collections.abc import Mapping
from typing import Any, cast

from knn_pg._db.describe import Table
from knn_pg._db.steps import Steps, identifier, value
from knn_pg._recipe.kinds import KINDS, Kind
from knn_pg._recipe.recipe import Column, Feature, check_choice
from knn_pg._recipe.scalings import SCALINGS, is_learned
from knn_pg._store.location import for_both
from knn_pg.errors import InvalidInput


def as_features(
    source: Table,
    columns: list[Column],
    located: list[Column],
    categorical: list[Column],
    scaling: Any,
    feature_weights: Any,
    lengths: Mapping[str, int],
    member: str,
) -> Steps[list[Feature]]:
    """`located` are the last of the columns, and `lengths` those that vectors had so far in the `member` rows."""
    scaling, weights = for_both(scaling, located), {} if feature_weights is None else for_both(feature_weights, located)
    categories = _among_features(source, dict.fromkeys(each.name for each in categorical), columns, "categorical")
    weights = _among_features(source, weights, columns, "feature_weights")
    scalings = {} if isinstance(scaling, str) else _among_features(source, scaling, columns, "scaling")
    usual = scaling if isinstance(scaling, str) else "standard"
    check_choice("scaling", usual, SCALINGS)
    features = []
    for column in columns:
        kind = _kind(column, column.name in categories)
        if not KINDS[kind].scaled and scalings.get(column.name, "none") != "none":
            raise InvalidInput(f'Feature "{column.name}" is no number, so it has no scaling. Leave it out of scaling.')
        dims = (yield from _dimensions(source, column, lengths.get(column.name), member)) if kind == "vector" else 1
        scaled = KINDS[kind].scaled or (KINDS[kind].shaped and is_learned(usual))
        own = scalings.get(column.name, usual) if scaled else "none"
        if column in located:  # Alone, it stays in km.
            if isinstance(own, Mapping):
                raise InvalidInput('A location has no centre to pin. Scale it by "none", which is km, and weigh it.')
            own = "none" if own == "none" or columns == located else "standard"
        feature = Feature(**vars(column), kind=kind, dims=dims, weight=weights.get(column.name, 1))
        features.append(feature.scaled_by(own))
    return features


def _among_features(source: Table, given: Any, features: list[Column], option: str) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise InvalidInput(f"{option} is {given!r}. Give a mapping from feature names to their settings.")
    settings = {source.column(name).name: setting for name, setting in given.items()}
    if stray := settings.keys() - {feature.name for feature in features}:
        raise InvalidInput(f'{option} names "{min(stray)}", which is no feature. Add it to the features, or drop it.')
    return settings


def _kind(column: Column, categorical: bool) -> Kind:
    for kind, rules in KINDS.items():
        if rules.takes(column, categorical):
            return cast(Kind, kind)
    if column.is_array and column.is_numeric:
        as_tags = ", or name this one in categorical if it holds tags" * KINDS["tags"].takes(column, True)
        raise InvalidInput(
            f'Column "{column.name}" is an array of {"decimals" if as_tags else "floats"}, and arrays count as sets'
            f" of tags. Store an embedding in a pgvector column{as_tags}."
        )
    role = "category" if categorical else "feature"
    raise InvalidInput(
        f'Column "{column.name}" has type {column.declared}, which cannot be a {role}.'
        " Use numbers, booleans, dates, text, arrays or pgvector columns, generated ones if need be."
    )


def _dimensions(source: Table, column: Column, so_far: int | None, member: str) -> Steps[int]:
    if (declared := source.modifiers[column.name]) > 0:
        return declared
    name = identifier(column.name)
    query = f"SELECT array_agg(DISTINCT cardinality({name}::real[])) FROM {source.name} _s WHERE {name} IS NOT NULL"
    lengths = (yield from value(f"{query} AND {member}")) or []
    if so_far and (so_far in lengths or not lengths):
        return so_far  # Vectors of another length are missing values.
    if len(lengths) != 1:
        problem = f"vectors of {lengths[0]} and of {lengths[1]} dimensions" if lengths else "no vector yet"
        raise InvalidInput(f'Column "{column.name}" holds {problem}. Give it one length, as in vector(384).')
    return int(lengths[0])
