"""Held-out log loss of `features="*", auto=True` on public two-class tables that have a rare class."""

import warnings

import numpy as np
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold

from benchmarks import quality, raw_tables

MAX_TABLE_RATIO, MAX_MEAN_RATIO = 1.1, 1.0


def run(bench, *table_names):
    warnings.simplefilter("ignore")
    losses = []
    for name in table_names or raw_tables.RARE_CLASS:
        losses.append(measure_log_losses(bench, raw_tables.RARE_CLASS[name]().rows))
        report_losses(name, *losses[-1], MAX_TABLE_RATIO)
    report_losses(f"mean of those {len(losses)}", *np.mean(losses, axis=0), MAX_MEAN_RATIO)


def measure_log_losses(bench, rows):
    """Return the log loss of knn_pg and of boosting, each as the mean over the same three folds."""
    x, y, labels, losses = rows.drop(columns="target"), rows.target, np.unique(rows.target), []
    for train, test in KFold(3, shuffle=True, random_state=0).split(x):
        bench.db.load(rows.iloc[train].reset_index(drop=True), "t", replace=True)
        model = bench.db.create_model("m", "t", "*", "target", auto=True)
        peer = quality.boosting(x.iloc[train], y.iloc[train], labels)
        assert model.classes.tolist() == peer.classes_.tolist()
        probabilities = model.predict_proba(x.iloc[test]), peer.predict_proba(quality.as_categories(x.iloc[test]))
        assert ((probabilities[0] > 0) & (probabilities[0] < 1)).all()
        losses.append([log_loss(y.iloc[test], each) for each in probabilities])
        model.drop()
    return np.mean(losses, axis=0)


def report_losses(job, loss, peer_loss, max_ratio):
    verdict = f"at most {max_ratio:g}x" + " **missed**" * bool(loss > max_ratio * peer_loss)
    print(f"| {job} | {loss:.4f} | boosting | {peer_loss:.4f} | {loss / peer_loss:.3f}x | {verdict} |", flush=True)
