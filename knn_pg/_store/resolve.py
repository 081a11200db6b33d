"""From the options that a user gave and the table's columns to a recipe."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from knn_pg._db.describe import Table, describe
from knn_pg._db.expressions import of
from knn_pg._db.steps import Steps, execute, guarded, identifier, value
from knn_pg._db.table_names import MAX_NAME_BYTES
from knn_pg._recipe.kinds import KINDS
from knn_pg._recipe.recipe import (
    DEFAULT_CALIBRATION,
    MAX_FEATURES,
    Column,
    Feature,
    FilterColumn,
    Recipe,
    check_count,
    parts_of,
)
from knn_pg._recipe.rules import checked
from knn_pg._recipe.scalings import is_learned
from knn_pg._store.features import as_features
from knn_pg._store.location import coordinates
from knn_pg._store.survey import holds_classes, reasons, survey
from knn_pg._store.targets import task_for
from knn_pg._store.where import resolve_where, where_sql
from knn_pg.errors import InvalidInput, Option


def resolve(
    name: str,
    table: str,
    features: Any,
    *,
    target: Any,
    key: Any,
    task: str | None,
    scaling: Any,
    feature_weights: Any,
    categorical: Any,
    same: Any,
    before: Any,
    location: Any,
    index: bool | None,
    ignore: Any = None,
    groups: Any = None,
    auto: bool = False,
    lengths: Mapping[str, int] | None = None,
    earlier: Recipe | None = None,
    **plain: Any,
) -> Steps[Recipe]:
    """`lengths` are for vectors that declare none, and `plain` the options that go into the recipe as they are.

    What an `earlier` recipe settled by looking at the rows is not judged again.
    """
    if not isinstance(name, str) or not 0 < len(name.encode()) <= MAX_NAME_BYTES or "\0" in name:
        raise InvalidInput(f"{name!r} cannot name a model. Choose a name of 1 to {MAX_NAME_BYTES} bytes.")
    source = yield from describe(table)
    index = yield from _has_index(source, index)
    if again := "where_columns" in plain:  # It was resolved before, perhaps under other names.
        present = (FilterColumn(**vars(source.column(c.name)), called=c.called) for c in plain["where_columns"])
        plain["where_columns"] = tuple(present)
        member = yield from where_sql(source, plain["where"], plain["where_columns"])
    else:
        plain["where"], plain["where_columns"], member = yield from resolve_where(source, plain["where"])
    targets, same_columns, ids, ignored = map(source.some, (target, same, categorical, ignore))
    group_columns = tuple(dict.fromkeys(source.some(groups)))
    moments = _before(source.some(before), [*targets, *same_columns])
    located = yield from coordinates(source, location, "false" if again else member)  # Its rows were judged then.
    if isinstance(features, str | list) and features in ("*", ["*"]) and "*" not in source.columns:
        key_parts = parts_of(_key(source, key, index))
        others = (*key_parts, *targets, *same_columns, *group_columns, *moments, *ignored, *ids, *located)
        judged: dict[str, str | None] = {}
        if earlier and "features" in earlier.automatic:
            judged = {**dict.fromkeys(earlier.names), **earlier.left_out}
        columns, named_ids, plain["left_out"] = yield from survey(source, others, member, bool(located), judged)
        plain["automatic"] = ("features", *plain["automatic"])
        columns, ids = [each for each in source.columns.values() if each in (*columns, *ids)], ids + named_ids
    else:
        columns = [column for column in source.some(features) if column not in ignored]
    columns += located
    if not columns and plain.get("left_out"):
        raise InvalidInput(f"No column can be a feature: {reasons(plain['left_out'])}. Name the ones to compare by.")
    _check_names(columns, targets)
    if auto and task is None and targets and all(target.is_integer for target in targets):
        if earlier and "task" in earlier.chosen:
            task = earlier.task
        else:
            task = "classification" if (yield from holds_classes(source, targets[0], member)) else "regression"
        plain["chosen"] = ("task", *plain["chosen"])
    lengths = {feature.name: feature.dims for feature in earlier.of("vector")} if earlier else lengths or {}
    resolved = yield from as_features(source, columns, located, ids, scaling, feature_weights, lengths, member)
    if plain["missing"] is None and (auto or is_learned(scaling)):
        plain["missing"] = "impute"
    recipe = Recipe(
        tuple(resolved),
        name,
        source.name,
        _key(source, key, index),
        tuple(targets),
        multi_output=len(targets) > 1,
        task=task_for(targets, task),
        same=tuple(same_columns),
        groups=group_columns,
        before=moments,
        location=bool(located),
        index=index,
        **plain,
    )
    if auto and recipe.task == "classification":
        recipe = replace(recipe, calibration=DEFAULT_CALIBRATION)
    checked(recipe)
    for column in (*parts_of(recipe.key), *recipe.same, *recipe.groups):
        yield from _check_comparable(source, column)
    floats = {option: float(given) for option in ("p", "search_recall") if (given := plain[option]) is not None}
    features = tuple(replace(feature, weight=float(feature.weight)) for feature in resolved)
    return replace(recipe, features=features, k=check_count("k", recipe.k), **floats)  # type: ignore[arg-type]


def resolve_again(recipe: Recipe) -> Steps[Recipe]:
    """The same recipe, with the types that its columns have now."""

    def names(columns: Iterable[Column]) -> list[str]:
        return [column.name for column in columns]

    table, features = recipe.table, {feature.name: feature for feature in recipe.features}
    categorical = [name for name, feature in features.items() if feature.rules.labels]
    if recipe.of("tags"):  # Tags stay tags while their column is an array, of whatever type.
        source = yield from describe(table)
        categorical = [name for name in categorical if not features[name].is_array or source.column(name).is_array]
    kept = ("task", "k", "metric", "p", "weights", "adjust", "class_weight", "missing", "search_recall", "index")
    history = ("learned", "chosen", "scoring", "automatic", "pinned", "left_out", "where", "where_columns")
    return (
        yield from resolve(
            recipe.name,
            table,
            list(features)[: len(features) - len(recipe.located)],
            target=names(recipe.targets),
            key=names(parts_of(recipe.key)),
            scaling=recipe.learned_scaling or {name: each.pin or each.scaling for name, each in features.items()},
            feature_weights={name: feature.weight for name, feature in features.items()},
            categorical=categorical,
            same=names(recipe.same),
            groups=names(recipe.groups),
            shared_fit=recipe.shared_fit,
            restricted_auto=recipe.restricted_auto,
            calibration=recipe.calibration,
            before=names(recipe.before),
            location=names(recipe.located) or None,
            earlier=recipe,
            **{option: getattr(recipe, option) for option in kept + history},
        )
    )


def _check_names(features: list[Column], targets: list[Column]) -> None:
    if not 0 < len(features) <= MAX_FEATURES:
        raise InvalidInput(
            f"A model takes 1 to {MAX_FEATURES} features, not {len(features)}."
            + (" Put many numbers into one vector column." if features else " Name the columns to compare by.")
        )
    names = [column.name for column in (*features, *targets)]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InvalidInput(f'Column "{twice}" is named twice among the features and the target. Name it once.')


def _has_index(source: Table, given: Any) -> Steps[bool]:
    if not isinstance(given, bool | None):
        raise InvalidInput(f"index is {given!r}. Give True or False, or leave it out.")
    watchable = yield from value("SELECT knn._can_be_watched($1::regclass)", source.name)
    if given and not watchable:  # Before all else, since no other advice could be followed.
        raise InvalidInput(
            f"{source.name} can change without firing a trigger, as views and temporary, unlogged, foreign and"
            " inherited tables do.",
            "Use an ordinary or partitioned table, or create the model with {}.",
            Option("index", False),
        )
    return bool(watchable if given is None else given)


def _before(given: list[Column], others: list[Column]) -> tuple[Feature, ...]:
    if len(given) > 1 or any(column in others for column in given):
        raise InvalidInput(
            "before takes one column, which is neither a target nor in same. Name the one with the date."
        )
    for column in given:
        if not KINDS["number"].takes(column, False) or column.form == "bool":
            raise InvalidInput(
                f'Column "{column.name}" has type {column.declared}, which has no order in time.'
                " Give before a date, a timestamp or a number."
            )
    return tuple(Feature(**vars(column), scaling="none") for column in given)


def _key(source: Table, given: Any, index: bool) -> Column:
    if given is None and not source.primary_key:
        remedy = "Name a unique column with {}" + (", or add one." if index else ".")
        raise InvalidInput(f"{'Table ' * index}{source.name} has no primary key.", remedy, Option("key"))
    key = source.key(source.primary_key if given is None else given)
    if index and not source.finds_by(key):
        # A partitioned table takes no unique index that lacks the columns it is partitioned by.
        add = "CREATE INDEX ON {} ({})" if source.relkind == "p" else "ALTER TABLE {} ADD UNIQUE ({})"
        columns = ", ".join(identifier(part.name) for part in parts_of(key))
        whole = f" Its primary key, {', '.join(source.primary_key)}, is the default." * (len(source.primary_key) > 1)
        raise InvalidInput(
            f'Key "{key.name}" has no unique index to find its rows by.{whole} Choose another key, or run:'
            f" {add.format(source.name, columns)}."
        )
    return key


def _check_comparable(source: Table, column: Column) -> Steps[None]:
    """Some types have no equality: json, say, or a domain over an enum."""
    if column.form == "other" or column.declared != column.type:
        try:
            yield from guarded(execute(f"SELECT {of(column)} = {of(column)} FROM unnest('{{}}'::{source.name}[]) _s"))
        except InvalidInput:
            raise InvalidInput(
                f'Column "{column.name}" has type {column.declared}, which Postgres cannot compare with =.'
                " Choose another column, or change its type."
            ) from None
