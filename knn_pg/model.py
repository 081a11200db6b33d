"""A model: its searches, its predictions and its upkeep.

Whatever needs NumPy is imported where it is used, so that a single search from the shell starts quickly.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, Literal, Protocol, runtime_checkable

from knn_pg._annotations import DaskClient, np, pa, sa
from knn_pg._db.runners import Runner
from knn_pg._db.steps import Changing, Steps, guarded
from knn_pg._inputs.reading import Options
from knn_pg._inputs.values import key_texts, plain, query_of
from knn_pg._operations import Awaited, Blocking, Connected, as_property, operation, with_methods
from knn_pg._recipe.metrics import Metric
from knn_pg._recipe.recipe import CompositeKey, Recipe
from knn_pg._recipe.scalings import Scaling
from knn_pg._recipe.weightings import Weighting
from knn_pg._search import orm
from knn_pg._search.handle import Handle
from knn_pg._search.search import Page, Scope, search
from knn_pg._search.selects import select_search
from knn_pg._store import catalog
from knn_pg._store.catalog import Stored
from knn_pg._store.export import export
from knn_pg._store.schema import FORMAT_VERSION
from knn_pg._store.status import status
from knn_pg.errors import InvalidInput, NotInstalled, Option, ServerError
from knn_pg.results import Evaluation, Explanation, Neighbor, Predicted, Shapes, Status, Tuning, Written


@runtime_checkable  # Pydantic validates the annotation with isinstance.
class Splitter(Protocol):
    """One of scikit-learn's, such as `KFold`."""

    def split(self, X: "np.ndarray", y: "np.ndarray", /) -> Iterable[Any]: ...


Filter = Mapping[str, Any] | None
type Keys = Iterable[Any] | sa.SelectBase | None
Shown = str | Iterable[str] | None
type AnyTable = str | type | sa.Table  # The type is a mapped class.
Folds = int | Literal["loo"] | Splitter | Iterable[tuple[Any, Any]]
Scalings = Scaling | Mapping[Any, Scaling | Mapping[str, float]]


class BaseModel[Mode: (Blocking, Awaited)](Connected[Mode]):
    """What `Model` and `aio.AsyncModel` share."""

    def __init__(self, runner: Runner, handle: Handle) -> None:
        self._runner, self._handle = runner, handle

    def __repr__(self) -> str:
        return f"<knn_pg.{type(self).__name__} {self.name!r} on {self.recipe.table}>"

    @property
    def recipe(self) -> Recipe:
        """Its table, key, features, targets and options as last seen. Read-only, and asks the server nothing."""
        return self._handle.model.recipe

    @property
    def name(self) -> str:
        return self.recipe.name

    @property
    def features(self) -> list[str]:
        return self.recipe.names

    @property
    def k(self) -> int:
        return self.recipe.k

    @as_property
    @operation(reads=True, computes=True)
    def classes(self) -> Steps["np.ndarray | Any"]:
        """The labels in the table now, smallest first: the columns of `predict_proba`. A list for several targets."""
        return (yield from self._many(_predicting().classes))

    @operation(reads=True)
    def neighbors(
        self,
        row: Any,
        k: int | None = None,
        *,
        filter: Filter = None,
        among: Keys = None,
        exclude: Keys = None,
        columns: Shown = None,
        offset: int = 0,
        radius: float | None = None,
        at_most: Mapping[str, int] | None = None,
        unlike: Iterable[Any] | None = None,
    ) -> Steps[list[Neighbor]]:
        """The nearest rows, by distance and then by key. With a radius and no k, all within it.

        `columns` names what each neighbour's `row` holds; "*" is every column. `at_most={"brand": 2}` passes
        over a row whose brand already has two, and `unlike` over rows that are nearer to one of those keys.
        """
        page = Page.of(k, offset, radius, at_most, unlike)
        scope = yield from Scope.of(self.recipe.key, filter, among, exclude)
        return (yield from self._handle.using(lambda m: search(m, query_of(m.recipe, row), None, page, scope, columns)))

    @operation(reads=True)
    def similar(
        self,
        key: Any,
        k: int | None = None,
        *,
        filter: Filter = None,
        among: Keys = None,
        exclude: Keys = None,
        columns: Shown = None,
        offset: int = 0,
        radius: float | None = None,
        at_most: Mapping[str, int] | None = None,
        unlike: Iterable[Any] | None = None,
    ) -> Steps[list[Neighbor]]:
        """The other rows nearest to the one with this key or, for several keys, to the nearest of those."""
        page, liked = Page.of(k, offset, radius, at_most, unlike), _liked(self.recipe, key)
        scope = yield from Scope.of(self.recipe.key, filter, among, exclude)
        return (yield from self._handle.using(lambda model: search(model, None, liked, page, scope, columns)))

    def select_neighbors(
        self,
        row: Any,
        k: int | None = None,
        *,
        filter: Filter = None,
        among: Keys = None,
        exclude: Keys = None,
        offset: int = 0,
        radius: float | None = None,
        at_most: Mapping[str, int] | None = None,
        unlike: Iterable[Any] | None = None,
    ) -> "sa.Select":
        """`neighbors` as a SQLAlchemy select of rank, key, distance and target. Runs nothing."""
        page = Page.of(k, offset, radius, at_most, unlike)
        return select_search(self.recipe, query_of(self.recipe, row), None, page, filter, among, exclude)

    def select_similar(
        self,
        key: Any,
        k: int | None = None,
        *,
        filter: Filter = None,
        among: Keys = None,
        exclude: Keys = None,
        offset: int = 0,
        radius: float | None = None,
        at_most: Mapping[str, int] | None = None,
        unlike: Iterable[Any] | None = None,
    ) -> "sa.Select":
        """`similar` as a SQLAlchemy select of rank, key, distance and target. Runs nothing."""
        page = Page.of(k, offset, radius, at_most, unlike)
        return select_search(self.recipe, None, _liked(self.recipe, key), page, filter, among, exclude)

    @operation(reads=True, computes=True)
    def explain(
        self,
        row: Any = None,
        k: int | None = None,
        *,
        key: Any = None,
        columns: Shown = None,
        filter: Filter = None,
        among: Keys = None,
        exclude: Keys = None,
    ) -> Steps[Explanation]:
        """The prediction, each neighbour with its vote and adjustments, and each feature's share of the distance.

        Of a query, or of the row with a `key`, which is left out of its own vote. `columns` are shown beside each.
        """
        from knn_pg._batch.explain import explain

        own, *more = [None] if key is None else _liked(self.recipe, key)
        if more or (row is None) == (key is None):
            raise InvalidInput("One row is explained at a time.", "Give either its values or {}.", Option("key"))
        scope = yield from Scope.of(self.recipe.key, filter, among, exclude)
        return (yield from self._handle.using(lambda model: explain(self._handle, model, row, own, k, scope, columns)))

    @operation(reads=True, computes=True)
    def shapes(self) -> Steps[Shapes]:
        """Each feature's effect on the target, as `scaling="learned"` or `adjust=True` learned it. It has `plot()`."""
        from knn_pg._batch import methods

        return (yield from self._many(methods.shapes_of))

    @operation(reads=True, computes=True)
    def kneighbors(
        self, X: Any, k: int | None = None, *, filter: Filter = None, among: Keys = None, exclude: Keys = None
    ) -> Steps[tuple["np.ndarray", "np.ndarray"]]:
        """Distances and keys, each (queries, k). Narrower if fewer rows exist; any gaps hold inf and None."""
        from knn_pg._batch import methods

        scope = yield from Scope.of(self.recipe.key, filter, among, exclude)
        return (yield from self._many(methods.kneighbors, X, k, scope))

    @operation(reads=True, computes=True)
    def predict(
        self, X: Any, k: int | None = None, *, filter: Filter = None, among: Keys = None, exclude: Keys = None
    ) -> Steps["np.ndarray"]:
        """(queries,), or (queries, targets) for several. None or NaN where no row can vote."""
        scope = yield from Scope.of(self.recipe.key, filter, among, exclude)
        return (yield from self._many(_predicting().predict, X, k, scope))

    @operation(reads=True, computes=True)
    def predict_proba(
        self,
        X: Any,
        k: int | None = None,
        *,
        probability_of: Any = None,
        filter: Filter = None,
        among: Keys = None,
        exclude: Keys = None,
    ) -> Steps["np.ndarray | Any"]:
        """(queries, classes), in the order of `classes`. A list of such arrays for several targets.

        With `probability_of`, just that label's, shaped as `predict` is.
        """
        scope = yield from Scope.of(self.recipe.key, filter, among, exclude)
        return (yield from self._many(_predicting().predict_proba, X, k, scope, probability_of))

    @operation(reads=True, computes=True)
    def predict_interval(
        self,
        X: Any,
        coverage: float = 0.9,
        k: int | None = None,
        *,
        filter: Filter = None,
        among: Keys = None,
        exclude: Keys = None,
    ) -> Steps[tuple["np.ndarray", "np.ndarray"]]:
        """Low and high ends that hold the true value this often, calibrated on held-out rows or groups."""
        from knn_pg._batch import methods

        scope = yield from Scope.of(self.recipe.key, filter, among, exclude)
        return (yield from self._many(methods.predict_interval, X, k, scope, coverage))

    @operation(reads=True, computes=True)
    def transform(self, X: Any) -> Steps["np.ndarray"]:
        """The scaled and weighted features, in their order. Categories and tags take up to 32 columns each."""
        from knn_pg._batch import methods

        return (yield from self._many(methods.transform, X))

    @operation(reports=True, computes=True)
    def predict_file(
        self,
        source: Any,
        output: Any = None,
        *,
        k: int | None = None,
        replace: bool = False,
        coverage: float | None = None,
        probability_of: Any = None,
        filter: Filter = None,
        among: Keys = None,
        exclude: Keys = None,
        **reading: Any,
    ) -> Steps["pa.Table"]:
        """The rows of a file or a frame, each with its prediction. `reading` takes the options of `Database.load`.

        `output` is a .csv, .xlsx, .json or .parquet file to write them to as well.
        """
        from knn_pg._jobs.predicting_file import predict_file

        asking = k, (yield from Scope.of(self.recipe.key, filter, among, exclude)), coverage, probability_of
        return (yield from predict_file(self._many, source, output, replace, Options(**reading), *asking))

    @operation(computes=True)
    def predict_table(
        self,
        table: AnyTable,
        into: str | None = None,
        *,
        key: str | Iterable[str] | None = None,
        k: int | None = None,
        replace: bool = False,
        probability_of: Any = None,
        filter: Filter = None,
        among: Keys = None,
        exclude: Keys = None,
        client: DaskClient = None,
    ) -> Steps["Predicted | pa.Table"]:
        """Write (key, prediction[, probability]) for every row of a table or view, all or nothing.

        On the model's own table, neither the votes nor the shapes include a row's own target, its group or its future.
        `client` is a Dask client to spread the job over.
        The probability is the predicted label's, unless `probability_of` names one.
        """
        from knn_pg._jobs.predicting import write

        job = partial(write, table=orm.table_name(table), key=key, k=k, label=probability_of)
        result = yield from self._job(job, into, replace, filter, among, exclude, client)
        return result if into is None else Predicted(**vars(result))

    @operation(computes=True)
    def neighbors_table(
        self,
        into: str | None = None,
        k: int | None = None,
        *,
        radius: float | None = None,
        table: AnyTable | None = None,
        key: str | Iterable[str] | None = None,
        replace: bool = False,
        filter: Filter = None,
        among: Keys = None,
        exclude: Keys = None,
        client: DaskClient = None,
    ) -> Steps["Written | pa.Table"]:
        """Write (key, rank, neighbor, distance): each row's k nearest others or, with just a radius, all within it.

        The rows are the model's own, or those of `table`, which `key` labels.
        """
        from knn_pg._jobs.listing import write

        job = partial(write, table=orm.table_name(table), key=key, k=k, radius=radius)
        return (yield from self._job(job, into, replace, filter, among, exclude, client))

    @operation(computes=True)
    def duplicates_table(
        self,
        into: str | None = None,
        radius: float = 0,
        *,
        replace: bool = False,
        filter: Filter = None,
        among: Keys = None,
        exclude: Keys = None,
        client: DaskClient = None,
    ) -> Steps["Written | pa.Table"]:
        """Write (key, group_key) for rows that are chained to others within the radius, under their smallest key.

        A row that lacks more than half of its features is left out, and counted in `skipped`.
        """
        from knn_pg._jobs.duplicates import write

        return (yield from self._job(partial(write, radius=radius), into, replace, filter, among, exclude, client))

    @operation(computes=True)
    def outliers_table(
        self,
        into: str | None = None,
        k: int = 20,
        *,
        method: Literal["lof", "distance"] = "lof",
        replace: bool = False,
        filter: Filter = None,
        among: Keys = None,
        exclude: Keys = None,
        client: DaskClient = None,
    ) -> Steps["Written | pa.Table"]:
        """Write (key, score), where a higher score is rarer.

        "lof" is the local outlier factor, near 1 for an ordinary row. "distance" is the mean distance to the k nearest.
        """
        from knn_pg._jobs.outliers import write

        job = partial(write, k=k, method=method)
        return (yield from self._job(job, into, replace, filter, among, exclude, client))

    @operation(computes=True)
    def impute_table(
        self,
        into: str | None = None,
        k: int | None = None,
        *,
        replace: bool = False,
        filter: Filter = None,
        among: Keys = None,
        exclude: Keys = None,
        client: DaskClient = None,
    ) -> Steps["Written | pa.Table"]:
        """Write the key and the features, each gap filled from the nearest rows that have that value."""
        from knn_pg._jobs.imputing import write

        return (yield from self._job(partial(write, k=k), into, replace, filter, among, exclude, client))

    @operation(reads=True, computes=True)
    def evaluate(self, cv: Folds = 5, *, groups: Shown = None, seed: int = 0) -> Steps[Evaluation]:
        """Cross-validated scores beside a baseline. `cv` is a number of folds, "loo" or a scikit-learn splitter.

        Rows that are equal in `groups`, by default the model's own, are never on both sides of a fold.
        """
        from knn_pg._batch import scoring

        return (yield from self._many(scoring.evaluate_model, cv, seed, groups))

    @operation(reports=True, computes=True)
    def tune(
        self,
        k: int | Iterable[int] | None = None,
        *,
        weights: Weighting | Iterable[Weighting] | None = None,
        adjust: bool | Iterable[bool] | None = None,
        metric: Metric | Iterable[Metric] | None = None,
        scaling: Scalings | Iterable[Scalings] | None = None,
        cv: Folds = 5,
        groups: Shown = None,
        scoring: str | None = None,
        seed: int = 0,
        apply: bool = False,
    ) -> Steps[Tuning]:
        """Cross-validate each combination of these values. `apply` stores the best in the model, and refreshes it."""
        from knn_pg._batch.scoring import tune_model
        from knn_pg._store.shared_fit import check_tuning_candidates
        from knn_pg._tuning.tuning import applied, list_fit_candidates, list_values

        if apply:
            yield Changing()
            adjust, scaling = list_values("adjust", adjust), list_values("scaling", scaling)
            recipe = (yield from guarded(catalog.get(self.name))).recipe
            yield from guarded(check_tuning_candidates(recipe, list_fit_candidates(recipe, adjust, scaling)))
        options = {
            "k": k,
            "weights": weights,
            "adjust": adjust,
            "metric": metric,
            "scaling": scaling,
            "cv": cv,
            "scoring": scoring,
        }
        tuning: Tuning
        tuning, calibration = yield from self._many(tune_model, options | {"seed": seed}, groups, apply)
        if apply:
            yield from self._refresh(lambda recipe: applied(recipe, tuning.best_params | {"calibration": calibration}))
        return tuning

    @operation(reports=True)
    def status(self) -> Steps[Status]:
        """The recipe, the counts of rows, the drift of each feature, and whether to refresh."""
        self._handle.model, found = yield from guarded(status(self.name))
        return found

    @operation(reports=True)
    def export(self) -> Steps[str]:
        """SQL that creates this model, as fitted, on another database. It holds none of the table's rows."""
        return (yield from guarded(export(self.name)))

    @operation(computes=True)
    def refresh(self) -> Steps[None]:
        """Fit the scaling again, unless it is pinned, and rebuild the index. Searches and writes go on meanwhile."""
        yield from self._refresh()

    @operation(computes=True)
    def drop(self) -> Steps[None]:
        """Remove the model. Its table stays as it is."""
        from knn_pg._store import build

        yield from guarded(build.drop(self.name))
        self._handle.cache = None

    def _many(self, answer: Callable[..., Steps[Any]], *arguments: Any) -> Steps[Any]:
        def steps(model: Stored) -> Steps[Any]:
            if model.format > FORMAT_VERSION:
                raise ServerError(f'Model "{self.name}" uses options of a later release. Upgrade the knn-pg package.')
            return answer(self._handle, model, *arguments)

        return (yield from self._handle.using(steps))

    def _job(
        self, write: Any, into: str | None, replace: bool, filter: Filter, among: Keys, exclude: Keys, client: Any
    ) -> Steps[Any]:
        from knn_pg._jobs.job import run

        scope = yield from Scope.of(self.recipe.key, filter, among, exclude)
        selects = [keys for keys in (among, exclude) if hasattr(keys, "selected_columns")]
        return (yield from self._many(run, write, into, replace, scope, client, selects))

    def _refresh(self, change: Callable[[Recipe], Recipe] | None = None) -> Steps[None]:
        from knn_pg._store import build

        refreshed: Stored = yield from guarded(build.refresh(self.name, change))
        self._handle.model, self._handle.cache = refreshed, None


@with_methods
class Model(BaseModel[Blocking]):
    """Get one from `Database.create_model` or `Database.model`.

    A row is a mapping by feature name, or a sequence in feature order. X is many of them: a 2-D array, a
    pandas or Polars frame, or a list. Every search and prediction takes:

    - `k`: how many neighbours; by default the model's.
    - `filter`: conditions on any column, such as `{"sold": False, "price": {"lt": 500_000}}`.
    - `among`, `exclude`: the only keys that may be found, and keys that may not; lists or SQLAlchemy selects.

    The methods that end in `_table` write the table `into`. Without `into` they return a pyarrow.Table.
    """


@cache
def _predicting() -> Any:
    """knn-pg-client has no arrays, and leaves the vote to SQL."""
    try:
        from knn_pg._batch import methods
    except NotInstalled:
        from knn_pg._search import one_row

        return one_row
    return methods


def _is_whole_key(given: Any) -> bool:
    return isinstance(given, list) or (isinstance(given, str) and given.startswith("[") and given.endswith("]"))


def _liked(recipe: Recipe, key: Any) -> list[str]:
    key = plain(key)
    if isinstance(recipe.key, CompositeKey) and isinstance(key, list) and key and not _is_whole_key(key[0]):
        key = [key]
    if not (liked := key_texts(key if isinstance(key, list) else [key], "key")):
        raise InvalidInput("There is no row to be similar to. Give a key, or a list of them.")
    return liked
