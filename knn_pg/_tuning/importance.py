"""Learn feature weights from the importances of a forest, and keep them only if they help."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from knn_pg._math.encoding import MOST_SLOTS, Encoding
from knn_pg._math.examples import Examples
from knn_pg._math.scaling import Space
from knn_pg._progress import progress
from knn_pg._recipe.recipe import LARGEST_VALUE, Recipe
from knn_pg._tuning.folds import plan_internal_folds, scorable
from knn_pg._tuning.scores import default_scoring, score_named
from knn_pg._tuning.validation import Validation, Voting

_FOLDS = 5
_TREES = 40  # For each fold.
_MOST_ROWS = 10_000
_MOST_CLASSES = 50
_POWERS = (0.5, 0.75, 1.0, 2.0)  # A weight is an importance to one of these, from mild to sharp.
_LEAST_STRENGTH = 1e-3

Encoded = list[np.ndarray]  # Each feature's columns, centred.


def learn_weights(recipe: Recipe, examples: Examples, seed: int = 0) -> Recipe:
    """The recipe with learned weights, or as it was unless they clearly improve cross-validation."""
    with progress("Learning feature weights", _FOLDS) as advance:
        return _learn(recipe, scorable(recipe, examples), seed, advance)


def relearn_weights(recipe: Recipe, train: Examples, seed: int) -> Recipe:
    """Inside a fold. The recipe's own weights are dropped: they may have seen the held-out rows."""
    plain = tuple(replace(feature, weight=float(feature.weight > 0)) for feature in recipe.features)
    return _learn(replace(recipe, features=plain), train, seed, lambda folds: None)


def _learn(recipe: Recipe, examples: Examples, seed: int, advance: Callable[[float], None]) -> Recipe:
    size = examples.rows.size
    if sum(feature.weight > 0 for feature in recipe.features) < 2 or size < 2 * _FOLDS:
        return recipe
    if size > _MOST_ROWS:
        examples = examples.take(_sample(examples, np.random.default_rng(seed)))
    if examples.clusters is not None and np.ptp(examples.clusters) == 0:
        return recipe  # No group can be held out to show a gain.
    plan = plan_internal_folds(recipe, examples, seed)
    score = score_named(default_scoring(examples), examples)
    importances, gains = [], []
    for fold in plan.folds:
        # Each forest is judged on rows that it has not seen, or noise would look like a gain.
        train = examples.take(fold.train)
        encoded = _encoded(recipe, train)
        importances.append(_importances(encoded, train, seed))
        candidates = [_weighted(recipe, encoded, importances[-1] ** power) for power in _POWERS]
        ks = [min(recipe.k, plan.largest_k)]
        validation = Validation(examples, plan._replace(folds=[fold]), ks, [Voting.of(recipe)])
        before, *after = (validation.scores(each, score).item() for each in (recipe, *candidates))
        gains.append(score.sign * (np.array(after) - before))
        advance(1)
    gain, doubt = np.mean(gains, axis=0), np.std(gains, axis=0, ddof=1) / np.sqrt(len(gains))
    if not (clear := gain > doubt).any():
        return recipe
    power = _POWERS[np.where(clear, gain, 0).argmax()]
    return _weighted(recipe, _encoded(recipe, examples), np.mean(importances, axis=0) ** power)


def _sample(examples: Examples, rng: np.random.Generator) -> np.ndarray:
    """Rare classes are favoured, or a large table's sample might hold none of them."""
    priority = rng.random(examples.rows.size)
    if examples.classes:
        labels = examples.targets[:, 0]
        priority *= np.sqrt(np.bincount(labels))[labels]
    return np.sort(np.argpartition(priority, _MOST_ROWS)[:_MOST_ROWS])


def _importances(encoded: Encoded, examples: Examples, seed: int) -> np.ndarray:
    """One for each feature, the largest being 1."""
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    blocks = [_narrowed(block, seed) for block in encoded]
    owners = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
    if examples.classes:
        kind, y = RandomForestClassifier, np.column_stack([_common(each) for each in examples.targets.T])
    else:
        kind, y = RandomForestRegressor, _standardised(examples.targets)
    forest = kind(_TREES, max_features=0.33, min_samples_leaf=3, random_state=seed, n_jobs=-1)
    forest.fit(_standardised(np.hstack(blocks)), y[:, 0] if y.shape[1] == 1 else y)
    totals = np.bincount(owners, np.maximum(forest.feature_importances_, 0))
    return totals / totals.max() if totals.any() else np.ones(len(totals))


def _encoded(recipe: Recipe, examples: Examples) -> Encoded:
    space = Space.fit(recipe, examples.rows)
    rows = space.prepare(examples.rows)
    encoding = Encoding.fit(space, rows)
    x = encoding.encode(rows).clip(-LARGEST_VALUE, LARGEST_VALUE)  # So that no variance overflows.
    x -= x[0].copy()  # A constant column is then exactly 0.
    x -= x.mean(axis=0)
    return [x[:, encoding.owners == j] for j in range(len(recipe.features))]


def _narrowed(block: np.ndarray, seed: int) -> np.ndarray:
    """A wide vector's principal components: its many columns would draw most of the splits."""
    from sklearn.utils.extmath import randomized_svd

    if block.shape[1] <= MOST_SLOTS:
        return block
    components, strengths, _ = randomized_svd(block, MOST_SLOTS, random_state=seed)
    return components * (strengths > 1e-9 * strengths[0])


def _standardised(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(axis=0)) / np.maximum(x.std(axis=0), 1e-300)


def _common(labels: np.ndarray) -> np.ndarray:
    """The commonest classes, and one for all the rest: a tree keeps a count of each in every node."""
    return np.minimum(np.argsort(np.argsort(-np.bincount(labels), kind="stable")), _MOST_CLASSES)[labels]


def _weighted(recipe: Recipe, encoded: Encoded, strengths: np.ndarray) -> Recipe:
    """Each feature gets a spread equal to its strength, whatever its kind or scaling. A weight of 0 stays."""
    features = []
    for feature, block, strength in zip(recipe.features, encoded, strengths, strict=True):
        spread = np.sqrt(block.var(axis=0).sum())
        weight = max(strength, _LEAST_STRENGTH) * (feature.weight / spread if spread else 1)
        rounded = float(f"{np.clip(weight, 1e-12, 1e12):.3g}")
        features.append(replace(feature, weight=rounded) if feature.weight else feature)
    if recipe.location:
        features[-2:] = [replace(each, weight=max(other.weight for other in features[-2:])) for each in features[-2:]]
    return replace(recipe, features=tuple(features))
