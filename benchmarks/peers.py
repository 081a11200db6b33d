"""In-memory libraries, each on all cores and with its index already built."""

import faiss
import numpy as np
from scipy.spatial import cKDTree
from sklearn.neighbors import NearestNeighbors

from benchmarks.harness import check, once, repeated

_TRIAL = 200


def _faiss(x, metric, p):
    kinds = {"manhattan": faiss.METRIC_L1, "chebyshev": faiss.METRIC_Linf, "minkowski": faiss.METRIC_Lp}
    index = faiss.IndexFlat(x.shape[1], kinds.get(metric, faiss.METRIC_L2))
    index.metric_arg = p
    index.add(x.astype("f"))
    return lambda queries, k: index.search(queries.astype("f"), k)[0].clip(0) ** (1 / p if p < np.inf and p != 1 else 1)


def _scipy(x, metric, p):
    tree = cKDTree(x)
    return lambda queries, k: tree.query(queries, k, p=p, workers=-1)[0].reshape(len(queries), k)


def _scikit_learn(x, metric, p):
    fitted = NearestNeighbors(p=p, n_jobs=-1).fit(x)
    return lambda queries, k: fitted.kneighbors(queries, k)[0]


def fastest(x, queries, ours, metric="euclidean", k=10):
    """The name and time of the quickest peer, whose distances must equal ours.

    Each first answers a few queries, and only those within reach of the best answer them all.
    Cosine is given to them as Euclidean between unit vectors, so that their trees can serve it.
    """
    p = {"manhattan": 1, "chebyshev": np.inf, "minkowski": 3}.get(metric, 2)
    if metric == "cosine":
        x, queries = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (x, queries))
        ours = np.sqrt(2 * ours)
    makers = {"faiss flat": _faiss, "scikit-learn": _scikit_learn} | ({"cKDTree": _scipy} if x.shape[1] < 200 else {})
    peers = {name: make(x, metric, p) for name, make in makers.items()}
    trials = {name: once(lambda ask=ask: ask(queries[:_TRIAL], k))[0] for name, ask in peers.items()}
    results = {
        name: repeated(lambda ask=ask: ask(queries, k))
        for name, ask in peers.items()
        if trials[name] < 3 * min(trials.values()) + 0.03
    }
    name = min(results, key=lambda each: results[each][0])
    # faiss subtracts large float32 squares, so its small distances are rough.
    check(ours, results[name][1], 2e-2 if name == "faiss flat" else 1e-4)
    return name, results[name][0]
