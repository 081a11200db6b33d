"""Each row's nearest rows, as a table."""

import math
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from knn_pg._db.steps import Steps
from knn_pg._jobs.destination import Destination
from knn_pg._jobs.job import Job
from knn_pg._jobs.sources import VALUES_AT_ONCE, Chunk, Source
from knn_pg._search.search import Page

_FIRST_TRY = 16  # Within a radius, rows that have as many neighbours are asked again for more.


def write(job: Job, table: str | None, key: Any, k: Any, radius: Any) -> Steps[Destination]:
    recipe, page = job.model.recipe, Page.of(k, radius=radius)
    k, radius = (recipe.k_or(k), math.inf) if page.radius is None else (page.k, page.radius)
    queried = None
    if table is not None or key is not None:
        queried = yield from job.rows_of(table or recipe.table, key, voters=False)
    key_type = (queried.key if queried else recipe.key).type
    columns = {"key": key_type, "rank": "integer", "neighbor": recipe.key.type, "distance": "double precision"}
    out = yield from job.destination(columns, queried)
    source: Source = queried or (yield from job.own_rows())
    yield from job.do("Searching", source, k or _FIRST_TRY, partial(_list, k, radius, out))
    return out


def _list(k: int | None, radius: float, out: Destination, chunk: Chunk) -> Steps[None]:
    waiting, most = np.flatnonzero(chunk.answerable), k or _FIRST_TRY
    at_once = max(len(waiting) * most, VALUES_AT_ONCE)
    while len(waiting):
        unfinished = []
        for some in np.array_split(waiting, min(len(waiting), -(-len(waiting) * most // at_once))):
            (distances, positions), keys, *_ = yield from chunk.nearest(some, most, radius)
            more = (positions[:, -1] >= 0) & (k is None)
            unfinished.append(some[more])
            asking, ranks = np.nonzero((positions >= 0) & ~more[:, None])
            found = keys[positions[asking, ranks]], distances[asking, ranks]
            alone = int(np.count_nonzero(positions[:, 0] < 0)) if radius == math.inf else 0
            yield from out.write([chunk.keys[some[asking]], ranks + 1, *found], alone)
        waiting, most = np.concatenate(unfinished), 8 * most
    if len(lacking := chunk.keys[~chunk.answerable]):
        yield from out.write([lacking, *[pa.nulls(len(lacking))] * 3], len(lacking))
