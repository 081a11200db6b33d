"""Fit an additive model by penalised likelihood. The rows themselves decide how far each shape may stray from level.

A number's shape is taken for a random walk over its knots, and a category's effects for independent draws. The
variance of each feature's steps is estimated from the evidence (MacKay's update), so noise comes out flat.
"""

from typing import Any, NamedTuple

import numpy as np

from knn_pg._math.additive import MOST_KNOTS, Additive, pieces_of, slots_among
from knn_pg._math.examples import Examples
from knn_pg._math.rows import Rows
from knn_pg._recipe.recipe import Recipe

MOST_ROWS = 100_000
MOST_LABELS = 1000
MOST_CLASSES = 40
_MOST_VALUES = 40_000_000  # Rows times features times outputs.
_EVEN = 0.2  # Knots lie at quantiles, moved this far towards even spacing so that long tails get some.
_FEWEST_IN_A_PIECE = 8
_SHARED = 3  # A value that fewer rows have is not made a knot, where any role could read it.
_MANY_LABELS, _CONVINCING = 20, 2  # So many are ignored unless they raise the log evidence by this much.
_ROUNDS, _STEPS = 6, 8
_MISSING, _STEP, _LABEL = range(3)  # The sorts of coefficient.


class _Design(NamedTuple):
    """Coefficients are chosen so that, within a feature, the rows say something of each independently."""

    slots: Any  # Sparse (rows, slots): how much of each knot or label a row has.
    basis: Any  # Sparse (slots, coefficients).
    shares: np.ndarray  # The mean of each slot.
    evidence: np.ndarray  # The sum of squares of each coefficient's centred column.
    groups: np.ndarray  # For each coefficient. Those of a group share a variance.
    sorts: np.ndarray  # For each group.


class _Fitted(NamedTuple):
    """One target's part of an Additive."""

    effects: np.ndarray  # (slots, outputs)
    intercepts: np.ndarray
    units: np.ndarray
    relative: np.ndarray
    classes: np.ndarray


def learn(recipe: Recipe, examples: Examples) -> Additive:
    from threadpoolctl import threadpool_limits

    counted = np.array([f.weight > 0 and f not in recipe.located for f in recipe.by_kind if f.rules.shaped], bool)
    outputs = sum(min(len(each), MOST_CLASSES) for each in examples.classes) or len(recipe.targets)
    examples = examples.sample(int(np.clip(_MOST_VALUES // max(outputs * len(counted), 1), 10_000, MOST_ROWS)))
    rows = examples.rows
    knots = [_knots(x if counts else x[:0]) for x, counts in zip(rows.numbers.T, counted, strict=False)]
    codes = [_codes(x if counts else x[:0]) for x, counts in zip(rows.categories.T, counted[len(knots) :], strict=True)]
    with threadpool_limits(1):  # On matrices this small, threads only wait for each other.
        design = _design(rows._replace(numbers=np.where(counted[: len(knots)], rows.numbers, 0)), knots, codes)
        targets = examples.targets.T
        fits = [
            _fit_classes(design, y, examples.codes[t]) if examples.classes else _fit_amounts(design, y)
            for t, y in enumerate(targets)
        ]
    effects, intercepts, units, relative, classes = zip(*fits, strict=True)
    ends = np.cumsum([len(each) + 1 for each in (*knots, *codes)], dtype=int)
    values, spreads = [], []
    for own, shares in zip(np.split(np.hstack(effects), ends)[:-1], np.split(design.shares, ends), strict=False):
        own = np.where(shares[:, None] > 0, own - shares @ own, 0)  # What no row had gets the average effect.
        values.append(np.round(np.vstack([_positions(own, shares, classes), own.T]), 9) + 0.0)
        spreads.append(np.sqrt(shares @ np.square(values[-1][0])))
    intercept, unit, logged = map(np.concatenate, (intercepts, units, relative))
    return Additive(knots, codes, values, np.array(spreads), intercept, unit, logged, [c for c in classes if len(c)])


def make_flat_shapes(recipe: Recipe) -> Additive:
    """Return the shapes that no training rows give: no feature has an effect, and no class has an output."""
    is_classifier = recipe.task == "classification"
    output_count = 0 if is_classifier else len(recipe.targets)
    knots = [np.zeros(1) for _ in recipe.of("number")]
    codes = [np.zeros(0, np.int64) for _ in recipe.of("category")]
    values = [np.zeros((1 + output_count, len(each) + 1)) for each in (*knots, *codes)]
    intercepts, units, relative = np.zeros(output_count), np.ones(output_count), np.zeros(output_count, bool)
    classes = [np.zeros(1, np.int64) for _ in recipe.targets if is_classifier]
    return Additive(knots, codes, values, np.zeros(len(values)), intercepts, units, relative, classes)


def _knots(x: np.ndarray) -> np.ndarray:
    distinct, counts = np.unique(x[~np.isnan(x)], return_counts=True)
    if not len(distinct):
        return np.zeros(1)
    if counts.sum() >= 200:  # The extremes count as the first that enough rows reach.
        low, high = np.searchsorted(np.cumsum(counts), [_SHARED, int(counts.sum()) - _SHARED + 1])
        distinct, counts = distinct[low : high + 1], np.add.reduceat(counts, [0, *range(low + 1, high + 1)])
    reached, places = np.cumsum(counts), np.arange(len(distinct))
    if len(distinct) > MOST_KNOTS:
        below = (reached - counts) / reached[-1]
        low, high = distinct[np.searchsorted(below, [0.002, 0.998], "right") - 1]
        along = (1 - _EVEN) * below + _EVEN * (distinct.clip(low, high) - low) / ((high - low) or 1)
        places = np.unique(np.searchsorted(along, np.linspace(0, 1, MOST_KNOTS) * along[-1]))
    kept, fewest = [0], min(_FEWEST_IN_A_PIECE, reached[-1] // 10)
    for place in places[1:]:
        enough = min(reached[place] - reached[kept[-1]], reached[-1] - reached[place - 1]) >= fewest
        # Between knots any closer, a level and a slope would lose their digits.
        apart = distinct[place] - distinct[kept[-1]] > max(1e-11 * abs(distinct[place]), 1e-60)
        kept += [place] if apart and (enough or place == places[-1]) else []
    knots = distinct[kept]
    room = np.minimum(np.diff(knots, prepend=-np.inf), np.diff(knots, append=np.inf)).clip(max=1e100)
    step = 10 ** np.floor(np.log10(room / 4))
    common = np.isin(x, knots)
    rare = np.bincount(np.searchsorted(knots, x[common]), minlength=len(knots)) < _SHARED
    return np.where(rare, np.round(knots / step) * step, knots)


def _codes(labels: np.ndarray) -> np.ndarray:
    """A label that only one row has would give that row's target away."""
    codes, counts = np.unique(labels, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:MOST_LABELS]
    return np.sort(codes[commonest[counts[commonest] > 1]])


def _design(rows: Rows, knots: list[np.ndarray], codes: list[np.ndarray]) -> _Design:
    from scipy import sparse

    size, start = rows.size, 0
    places, amounts, bases = [np.zeros(size, np.int32)], [np.zeros(size)], [np.zeros((0, 0))]
    groups: list[tuple[int, np.ndarray]] = []
    for own, x in zip(knots, np.ascontiguousarray(rows.numbers.T), strict=True):
        missing, width = np.isnan(x), len(own) + 1
        left = np.maximum(pieces_of(own, x) - 1, 0)
        along = np.where(missing, 0, ((x - own[left]) / np.diff(own, append=np.inf)[left]).clip(0, 1))
        left[missing] = len(own)
        right = np.minimum(left + 1, len(own))
        places += [start + left, start + right]
        amounts += [1 - along, along]
        basis, evidence = _number_basis(left, along, width)
        bases.append(sparse.coo_array(basis))
        groups += zip((_MISSING, _STEP), evidence, strict=True)
        start += width
    for own, labels in zip(codes, rows.categories.T, strict=True):
        slots = slots_among(own, labels)
        counts = np.bincount(slots, minlength=len(own) + 1)
        places.append(start + slots)
        amounts.append(np.ones(size))
        bases.append(sparse.eye_array(len(counts)))
        groups.append((_LABEL, counts * (1 - counts / size)))
        start += len(counts)
    rows_of = np.arange(size + 1) * len(places)
    matrix = sparse.csr_array(
        (np.array(amounts).T.ravel(), np.array(places, np.int32).T.ravel(), rows_of), (size, start)
    )
    matrix.eliminate_zeros()
    groups = [(sort, evidence) for sort, evidence in groups if len(evidence)]
    return _Design(
        matrix,
        sparse.block_diag(bases, "csr"),
        matrix.T @ np.full(size, 1 / size),
        np.concatenate([[], *(evidence for _, evidence in groups)]),
        np.repeat(np.arange(len(groups)), [len(evidence) for _, evidence in groups]).astype(int),
        np.array([sort for sort, _ in groups], int),
    )


def _number_basis(left: np.ndarray, along: np.ndarray, width: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Columns for being missing, and then for the steps. With each of the two parts' sums of squares."""
    size, powers = len(left), (None, along, along * along)
    count, first, second = (np.bincount(left, each, width) for each in powers)
    sums = count - first + np.roll(first, 1)
    between = np.diag((first - second)[:-1], 1)
    gram = np.diag(count - 2 * first + second + np.roll(second, 1)) + between + between.T - np.outer(sums, sums) / size
    basis, evidence = np.zeros((width, 0)), []
    for part in (np.eye(width)[:, -1:], np.tri(width, width - 2, -1)):
        part = part - basis @ (basis.T @ gram @ part) / size
        spreads, axes = np.linalg.eigh(part.T @ gram @ part)
        kept = spreads > 1e-9 * size
        scale = size / spreads[kept].max(initial=1e-300)  # So that a variance means the same for every feature.
        basis = np.hstack([basis, part @ axes[:, kept] * (np.sqrt(scale) if kept.any() else 0)])
        evidence.append(spreads[kept] * scale)
    return basis, evidence


def _fit_amounts(design: _Design, y: np.ndarray) -> _Fitted:
    """Features often change a price by a share of itself. If that fits better, the effects are on its logarithm."""
    fits = []
    skewed = y.min() > 0 and y.mean() - np.median(y) > 0.05 * y.std()
    for relative in (False, True)[: 1 + skewed]:
        z = np.log(y) if relative else y
        unit = max(float(z.std()), 1e-100)
        effects, _ = _maximise(design, ((z - z.mean()) / unit)[:, None], classes=False)
        guess = z.mean() + unit * (design.slots @ effects - design.shares @ effects)[:, 0]
        fitted = _Fitted(effects, np.zeros(1), np.array([unit]), np.array([relative]), np.zeros(0, np.int64))
        fits.append((np.abs((np.exp(guess.clip(max=300)) if relative else guess) - y).mean(), fitted))
    return min(fits, key=lambda pair: pair[0])[1]


def _fit_classes(design: _Design, y: np.ndarray, codes: np.ndarray) -> _Fitted:
    counts = np.bincount(y)
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    codes = codes[order[:MOST_CLASSES]]
    codes[-1] *= len(order) <= MOST_CLASSES
    slots = np.zeros(len(counts), int)
    slots[order] = np.minimum(np.arange(len(order)), MOST_CLASSES - 1)
    has = np.eye(len(codes))[slots[y]]
    effects, intercepts = np.zeros((len(design.shares), 0)), np.zeros(0)
    if len(codes) > 1:
        effects, intercepts = _maximise(design, has[:, 1:] if len(codes) == 2 else has, classes=True)
    if len(codes) > 2:
        effects, intercepts = effects[:, 1:] - effects[:, :1], intercepts[1:] - intercepts[0]
    return _Fitted(effects, intercepts, np.ones(len(intercepts)), np.zeros(len(intercepts), bool), codes)


def _maximise(design: _Design, y: np.ndarray, classes: bool) -> tuple[np.ndarray, np.ndarray]:
    """In turns: some steps of L-BFGS on the coefficients, and an update of their variances."""
    from scipy.optimize import minimize

    slots, basis, shares, evidence, groups, sorts = design
    slots_back, basis_back, (size, outputs) = slots.T, basis.T, y.shape
    mean = y.mean(axis=0)
    start = np.log(mean / (1 - mean) if outputs == 1 else mean) if classes else mean
    fitted = np.vstack([start, np.zeros((len(groups), outputs))])  # The intercepts first.
    variances, noise = np.full(len(sorts), (1 + classes) / max(len(sorts), 1)), 1.0 if classes else 0.5
    curvature, guess = mean * (1 - mean) if classes else np.ones(1), y

    def cost(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal guess
        now = scaled.reshape(fitted.shape) * scales
        effects = basis @ now[1:]
        loss, guess = _loss(slots @ effects + (now[0] - shares @ effects), y, classes)
        errors, pull = (guess - y) / noise, now * stiffness
        total = errors.sum(axis=0)
        slope = np.vstack([total, basis_back @ (slots_back @ errors - np.outer(shares, total))]) + pull
        return loss / noise + (pull * now).sum() / 2, (slope * scales).ravel()

    for round in range(_ROUNDS):
        stiffness = np.append(0, 1 / variances[groups])[:, None]
        scales = (np.append(size, evidence)[:, None] * curvature / noise + stiffness) ** -0.5
        options = {"maxiter": _STEPS * (3 if round == _ROUNDS - 1 else 1), "ftol": 1e-7}
        found = minimize(cost, (fitted / scales).ravel(), jac=True, method="L-BFGS-B", options=options)
        fitted = found.x.reshape(fitted.shape) * scales
        curvature = (guess * (1 - guess)).mean(axis=0) + 1e-4 if classes else curvature
        told = evidence[:, None] * curvature / noise
        freedom = np.bincount(groups, (told / (told + stiffness[1:])).sum(axis=1))
        # One imagined coefficient of the usual size keeps a feature with little evidence from running away.
        usual = np.exp(np.bincount(sorts, np.log(variances)) / np.maximum(np.bincount(sorts), 1))[sorts]
        variances = (np.bincount(groups, np.square(fitted[1:]).sum(axis=1)) + usual) / (freedom + 1) + 1e-9
        if round == _ROUNDS - 2:  # However small, effects that are noise would sort the labels by their rows' targets.
            gains = np.square(fitted[1:]) * (told + stiffness[1:]) - np.log1p(told / stiffness[1:])
            doubtful = np.bincount(groups, gains.sum(axis=1)) / 2 < _CONVINCING
            variances[doubtful & (sorts == _LABEL) & (np.bincount(groups) >= _MANY_LABELS)] = 1e-18
            fitted[1:][variances[groups] < 1e-17] = 0
        if not classes:
            noise = max(float(np.square(guess - y).sum()) / max(size - freedom.sum(), size / 4), 1e-4)
    return basis @ fitted[1:], fitted[0]


def _loss(scores: np.ndarray, y: np.ndarray, classes: bool) -> tuple[float, np.ndarray]:
    """The negative log-likelihood, and what each row is expected to be."""
    if not classes:
        return float(np.square(scores - y).sum()) / 2, scores
    binary = y.shape[1] == 1
    top = np.maximum(scores, 0) if binary else scores.max(axis=1, keepdims=True)
    odds = np.exp(scores - top)
    total = odds + np.exp(-top) if binary else odds.sum(axis=1, keepdims=True)
    return float((np.log(total) + top).sum() - (scores * y).sum()), odds / total


def _positions(effects: np.ndarray, shares: np.ndarray, classes: tuple[np.ndarray, ...]) -> np.ndarray:
    """The effect itself. Of several, the mix that varies most over the rows."""
    if effects.shape[1] < 2:
        return effects.sum(axis=1)
    if len(classes[0]):  # No class is special, so each is taken against the mean of all.
        ends = np.cumsum([len(codes) - 1 for codes in classes])[:-1]
        every = (np.pad(own, ((0, 0), (1, 0))) for own in np.split(effects, ends, axis=1))
        effects = np.hstack([own - own.mean(axis=1, keepdims=True) for own in every])
    axis = np.linalg.svd(effects * np.sqrt(shares)[:, None], full_matrices=False).Vh[0]
    return effects @ axis * np.sign(axis[np.abs(axis).argmax()])
