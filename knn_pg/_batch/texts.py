"""What only the server can read, as it does for a single search: text for numbers and dates, and numbers for text."""

from dataclasses import replace

import numpy as np

from knn_pg._db.spellings import relabelled
from knn_pg._db.steps import Query, Steps
from knn_pg._inputs.queries import Queries
from knn_pg._inputs.values import TEXT_FORMS, Numeral, as_json

_NUMBERS = """
SELECT ARRAY(SELECT knn._number(given.text, feature.form, feature.name)
             FROM jsonb_array_elements(feature.texts) WITH ORDINALITY given (text, place) ORDER BY given.place),
       ARRAY(SELECT CASE WHEN knn._number(given.text, feature.form, feature.name) IS NOT NULL
                         THEN knn._parse_exact_number(given.text, feature.form)::text END
             FROM jsonb_array_elements(feature.texts) WITH ORDINALITY given (text, place)
             WHERE feature.place = $2::int ORDER BY given.place)
FROM jsonb_to_recordset($1::jsonb) feature (place int, name text, form text, texts jsonb) ORDER BY feature.place
"""


def read_texts(queries: Queries) -> Steps[Queries]:
    for feature in queries.recipe.of("category"):
        if feature.form in TEXT_FORMS and Numeral in map(type, queries.others[feature.name]):
            labels = yield from relabelled(queries.recipe.table, feature, queries.others[feature.name].tolist())
            queries = replace(queries, others=queries.others | {feature.name: np.array(labels, object)})
    if not queries.texts:
        return queries
    features = queries.recipe.amounts
    distinct = {j: list(dict.fromkeys(texts)) for j, (_, texts) in queries.texts.items()}
    asked = [
        {"place": j, "name": features[j].name, "form": features[j].form, "texts": texts}
        for j, texts in distinct.items()
    ]
    time_column = len(features) - 1 if queries.recipe.before else -1
    rows = yield Query(_NUMBERS, (as_json(asked), time_column), binary=True)
    return queries.with_texts_read(
        {j: dict(zip(distinct[j], numbers, strict=True)) for j, (numbers, _) in zip(distinct, rows, strict=True)},
        dict(zip(distinct.get(time_column, ()), rows[-1][1], strict=True)),
    )
