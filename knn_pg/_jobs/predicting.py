"""A prediction for every row of a table."""

import math
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from knn_pg._batch import methods
from knn_pg._batch.predictions import Ballots
from knn_pg._db.steps import Steps
from knn_pg._jobs.destination import Destination
from knn_pg._jobs.job import Job
from knn_pg._jobs.own_table import VoteWriter, find_own_key, vote_on_own_rows
from knn_pg._jobs.sources import Chunk, TableRows
from knn_pg._search.labels import check_task, get_calibrated_classes


def write(job: Job, table: str, key: Any, k: Any, label: Any) -> Steps[Destination]:
    recipe, labels = job.model.recipe, None
    check_task(recipe, None, "predict_table")
    k, source = recipe.k_or(k), (yield from job.rows_of(table, key, voters=True))
    if label is not None:
        check_task(recipe, "classification", "probability_of")
        labels = yield from methods.spellings(job.handle, job.model, label)
    columns = {"key": source.key.type}
    for target in recipe.targets:
        suffix = f"_{target.name}" if recipe.multi_output else ""
        columns[f"prediction{suffix}"] = "double precision" if recipe.task == "regression" else target.type
        if recipe.task == "classification":
            columns[f"probability{suffix}"] = "double precision"
    own_key = yield from find_own_key(source)
    destination = yield from job.destination(columns, source, [*own_key, *recipe.groups] if own_key else [])
    write_votes = partial(_write_votes, destination, labels)
    if own_key:
        yield from vote_on_own_rows(job, source, own_key, k, write_votes)
    else:
        yield from job.do("Predicting", source, k, partial(_vote_on_chunk, source, k, write_votes))
    return destination


def _vote_on_chunk(source: TableRows, k: int, write_votes: VoteWriter, chunk: Chunk) -> Steps[None]:
    recipe, answerable = source.model.recipe, np.flatnonzero(chunk.answerable)
    nearest = yield from chunk.nearest(answerable, k + recipe.beyond, math.inf)
    classes = yield from get_calibrated_classes(source.model, source.searches.classes())
    ballots = yield from Ballots.of(recipe, source.searches, nearest, classes)
    yield from write_votes(chunk.keys, answerable, ballots)


def _write_votes(
    destination: Destination,
    labels: list[str] | None,
    keys: np.ndarray,
    query_indices: np.ndarray,
    ballots: Ballots | None,
) -> Steps[None]:
    """`labels` has, for each target, the label whose probability is written. By default it is the predicted one."""
    if ballots is None:
        nulls = [pa.nulls(len(keys), pa.string())] * (len(destination.columns) - 1)
        return (yield from destination.write([keys, *nulls], len(keys)))
    recipe, results = ballots.recipe, []
    for j in range(len(recipe.targets)):
        if recipe.task == "regression":
            results.append(pa.array(ballots.amounts(j)))
        else:
            winners = ballots.winners(j)
            probabilities = ballots.chance_of(j, labels[j]) if labels else ballots.share_of(j, winners)
            results += [pa.array([*ballots.labels(j), None], pa.string()).take(winners), pa.array(probabilities)]
    indices = np.full(len(keys), -1)
    indices[query_indices[ballots.voted]] = np.flatnonzero(ballots.voted)
    selection = pa.array(indices, mask=indices < 0)
    yield from destination.write([keys, *(result.take(selection) for result in results)], selection.null_count)
