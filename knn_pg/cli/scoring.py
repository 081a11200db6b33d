"""The commands that show how a model predicts: evaluate, tune and shapes."""

from pathlib import Path
from typing import Annotated, Any

from knn_pg._recipe.metrics import METRICS
from knn_pg._recipe.scalings import SCALINGS
from knn_pg._recipe.weightings import WEIGHTS
from knn_pg.cli import options, parsing
from knn_pg.cli.connecting import open_model
from knn_pg.cli.options import Cv, Dsn, Format, Many, Name, Seed, choice, flag, option
from knn_pg.cli.output import note, show_result
from knn_pg.results.files import check_destination, writing

_PLOT_ENDINGS = (".png", ".svg", ".pdf", ".jpg")
_TRUTHS = {"false": False, "true": True}


def evaluate(
    name: Name, cv: Cv = "5", groups: options.Groups = None, seed: Seed = 0, format: Format = "table", dsn: Dsn = None
) -> None:
    """Score a model by cross-validation, beside a baseline.

    \b
    Example: knn-pg evaluate homes --cv 10
    """
    with open_model(dsn, name) as model:
        result = model.evaluate(parsing.number_or_word(cv), groups=parsing.items(groups), seed=seed)
    parts = {"model": result.scores, "std": result.std, "baseline": result.baseline}
    records = [{"score": score} | {part: each[score] for part, each in parts.items()} for score in result.scores]
    show_result(result, format, records)


def tune(
    name: Name,
    k: Annotated[Many, option("RANGE", "The values to try: 1-30, or 1,3,5.", "--k", "-k")] = None,
    weights: Annotated[Many, choice(WEIGHTS, "Those to try")] = None,
    adjust: Annotated[Many, choice(_TRUTHS, "Those to try")] = None,
    metric: Annotated[Many, choice(METRICS, "Those to try")] = None,
    scaling: Annotated[Many, choice(SCALINGS, "Those to try")] = None,
    cv: Cv = "5",
    groups: options.Groups = None,
    scoring: Annotated[str | None, option("NAME", "The score to go by, as evaluate names it.")] = None,
    seed: Seed = 0,
    apply: Annotated[bool, flag("--apply", "Store the best setting in the model.")] = False,
    plot: Annotated[Path | None, option("FILE", "Draw score against k in a .png, .svg, .pdf or .jpg file.")] = None,
    replace: Annotated[bool, flag("--replace", "Overwrite --plot.")] = False,
    format: Format = "table",
    dsn: Dsn = None,
) -> None:
    """Find the k, and other options, that predict best.

    \b
    Example: knn-pg tune homes --k 1-30 --weights uniform,distance --apply
    """
    if plot:
        check_destination(plot, _PLOT_ENDINGS, replace)
    grid: dict[str, Any] = {"weights": weights, "metric": metric, "scaling": scaling, "groups": groups}
    grid = {option: parsing.items(given) for option, given in grid.items()}
    grid["adjust"] = adjust and [_TRUTHS.get(each.lower(), each) for each in parsing.items(adjust) or ()]
    with open_model(dsn, name) as model:
        folds = parsing.number_or_word(cv)
        result = model.tune(parsing.counts(k), cv=folds, scoring=scoring, seed=seed, apply=apply, **grid)
    show_result(result, format, result.results)
    note(f"Model {name} now has the best setting." if apply else "The model is unchanged. --apply stores the best.")
    _draw(result, plot, replace)


def shapes(
    name: Name,
    plot: Annotated[Path | None, option("FILE", "Draw them in a .png, .svg, .pdf or .jpg file.")] = None,
    replace: Annotated[bool, flag("--replace", "Overwrite --plot.")] = False,
    format: Format = "table",
    dsn: Dsn = None,
) -> None:
    """Show what a model has learned of each feature's effect.

    \b
    Example: knn-pg shapes values
    """
    if plot:
        check_destination(plot, _PLOT_ENDINGS, replace)
    with open_model(dsn, name) as model:
        result = model.shapes()
    records = [
        {"feature": feature, "at": at, "target": output.target, "label": output.label, "effect": effect}
        for feature, shape in result.features.items()
        for output, effects in zip(result.outputs, shape.effects, strict=True)
        for at, effect in zip(shape.at, effects, strict=False)
    ]
    show_result(result, format, records)
    _draw(result, plot, replace)


def _draw(result: Any, plot: Path | None, replace: bool) -> None:
    if plot:
        with writing(plot, replace) as draft:
            result.plot(draft)
        note(f"Wrote {plot}.")
