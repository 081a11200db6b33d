"""An estimator's rows as a table, with a model over it."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np


def store(
    db: Any,
    name: str,
    table: str,
    features: Mapping[str, np.ndarray],
    targets: Mapping[str, np.ndarray],
    options: Mapping[str, Any],
    replace: bool,
) -> Any:
    import pyarrow as pa

    from knn_pg._db.steps import Steps, atomic

    columns = dict(features)
    for target, values in targets.items():
        columns[_unused(target, columns)] = values
    outputs = list(columns)[len(features) :]
    target_option = outputs[0] if len(outputs) == 1 else outputs or None
    # Keys must count the rows for ties to fall the same way, so a column named id cannot be the key.
    key = _unused("id", columns)
    if key != "id":
        columns[key] = np.arange(1, len(next(iter(columns.values()))) + 1)
    rows, given_key = pa.table(columns), None if key == "id" else key

    def steps() -> Steps[Any]:
        # Unwrapped, the two methods are steps that can share a transaction.
        yield from db.load.__wrapped__(db, rows, table, key=given_key, replace=replace)
        create_model = db.create_model.__wrapped__
        return (yield from create_model(db, name, table, list(features), target_option, replace=replace, **options))

    return db._runner.run(lambda: atomic(steps()), reads=False, computes=True)


def _unused(name: str, taken: Collection[str]) -> str:
    lowered = {each.strip().casefold() for each in taken}
    while name.casefold() in lowered:
        name += "_"
    return name
