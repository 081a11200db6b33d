"""A database: connect to it, load tables into it, and create and find models in it."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

from knn_pg._annotations import sa
from knn_pg._db.pool import POOL_SIZE, POOL_TIMEOUT
from knn_pg._db.runners import Runner
from knn_pg._db.steps import Steps, atomic, execute, guarded
from knn_pg._inputs.reading import DateOrder, DecimalMark, FieldType, Options
from knn_pg._operations import Awaited, Blocking, Connected, operation, with_methods
from knn_pg._recipe.metrics import Metric
from knn_pg._recipe.recipe import DEFAULTS, Missing, Recipe, Task, is_number
from knn_pg._recipe.scalings import is_learned
from knn_pg._recipe.weightings import Weighting
from knn_pg._search import orm
from knn_pg._search.handle import Handle
from knn_pg._store import catalog, existing, schema
from knn_pg._store.catalog import Stored
from knn_pg.errors import InvalidInput, Option
from knn_pg.model import AnyTable, BaseModel, Filter, Model, Scalings
from knn_pg.results import Loaded
from knn_pg.results.display import shown_as

type Column = str | sa.SQLColumnExpression
type Columns = Column | Sequence[Column]


class BaseDatabase[Mode: (Blocking, Awaited), M: BaseModel[Any]](Connected[Mode]):
    """What `Database` and `aio.AsyncDatabase` share."""

    _model_class: type[M]

    def __init__(self, runner: Runner, dsn: str | None) -> None:
        self._runner = runner
        self._handles: dict[str, Handle] = {}
        self.dsn = dsn  #: As it was given, password included. None for a connection of the caller's.

    @operation(computes=True)
    def load(
        self,
        source: Any,
        table: str | None = None,
        *,
        key: str | Sequence[str] | None = None,
        replace: bool = False,
        append: bool = False,
        separator: str | None = None,
        decimal: DecimalMark | None = None,
        date_order: DateOrder | None = None,
        encoding: str | None = None,
        types: Mapping[str, FieldType] | None = None,
        na_values: Sequence[str] | None = None,
        header: int | None = None,
        footer: int | None = None,
        names: Sequence[str] | None = None,
        sheet: str | None = None,
    ) -> Steps[Loaded]:
        """Put a CSV, TSV, .xlsx, JSON or Parquet file or a frame into a table, all or nothing.

        Adds a key `id` unless `key` names a column, or several. The options from `separator` on settle what a file
        leaves open; docs/files.md has each.
        """
        from knn_pg._load.load import load

        reading = Options(separator, decimal, date_order, encoding, types, na_values, header, footer, names, sheet)
        loaded = yield from guarded(load(source, table, reading, key=key, replace=replace, append=append))
        if replace or append:
            yield from schema.merge_table_changes(loaded.table)
        return loaded

    @operation(computes=True)
    def create_model(
        self,
        name: str,
        table: AnyTable,
        features: Columns = (),
        target: Columns | None = None,
        *,
        key: Columns | None = None,
        task: Task | None = None,
        k: int | Literal["auto"] | None = None,
        metric: Metric | None = None,
        p: float | None = None,
        weights: Weighting | None = None,
        adjust: bool | None = None,
        class_weight: Literal["balanced"] | Mapping[Any, float] | None = None,
        scaling: Scalings | None = None,
        feature_weights: Literal["auto"] | Mapping[Any, float] | None = None,
        categorical: Columns | None = None,
        ignore: Columns | None = None,
        same: Columns | None = None,
        before: Column | None = None,
        location: Sequence[Column] | None = None,
        where: Filter = None,
        missing: Missing | None = None,
        search_recall: float | None = None,
        index: bool | None = None,
        auto: bool = False,
        scoring: str | None = None,
        groups: Columns | None = None,
        shared_fit: bool | None = None,
        replace: bool = False,
        exist_ok: bool = False,
    ) -> Steps[M]:
        """Create a model over a table or a view, given by name or as a SQLAlchemy mapped class.

        From then on plain SQL can search it, and it follows every write. docs/python.md has each option.
        By default 5 neighbours vote equally, by the Euclidean distance between standardised features. With `auto`,
        cross-validation settles whichever of scaling, metric, k, weights and adjust are not given.
        Rows that are equal in `groups` stay on one side of every fold. Under row-level security, a fit that can reveal
        hidden rows requires `shared_fit=True`.
        With `exist_ok`, a model of this very recipe is returned as it is.
        """
        from knn_pg._store.resolve import resolve
        from knn_pg._store.shared_fit import restrict_new_recipe
        from knn_pg._store.survey import reasons

        tuned, learned = _is_auto(k), _is_auto(feature_weights)
        given = {"scaling": scaling, "metric": metric, "k": None if tuned else k, "weights": weights, "adjust": adjust}
        usual = DEFAULTS | ({"metric": "manhattan"} if is_learned(scaling) else {})
        options: dict[str, Any] = {option: usual[option] if each is None else each for option, each in given.items()}
        named = {
            "features": features,
            "target": target,
            "key": key,
            "scaling": options.pop("scaling"),
            "feature_weights": None if learned else feature_weights,
            "categorical": categorical,
            "ignore": ignore,
            "same": same,
            "groups": groups,
            "before": before,
            "location": location,
        }

        def resolved(earlier: Recipe | None = None) -> Steps[Recipe]:
            yield from schema.ensure()
            recipe = yield from resolve(
                name,
                orm.table_name(table),
                **{option: orm.column_names(table, each) for option, each in named.items()},
                **options,
                task=task,
                p=p,
                index=index,
                auto=auto,
                chosen=tuple(option for option, each in given.items() if auto and each is None),
                scoring=scoring,
                # Unless it is given, exist_ok accepts a model that knn.share_fit has shared since.
                shared_fit=bool(earlier and earlier.shared_fit) if shared_fit is None else shared_fit,
                class_weight=dict(class_weight) if isinstance(class_weight, Mapping) else class_weight,
                where=where,
                missing=missing,
                search_recall=search_recall,
                learned=learned,
                automatic=("k",) * tuned + ("feature_weights",) * learned,
                earlier=earlier,
            )
            if (auto or tuned or learned) and not recipe.targets:
                raise InvalidInput("'auto' chooses by how well a target is predicted. Give a target, or a value.")
            if scoring is not None and not (auto or tuned):
                raise InvalidInput(
                    "Nothing is left for scoring to choose.", "Drop it, or add {}.", Option("auto", True)
                )
            return recipe

        def create(replacing: bool) -> Steps[Stored]:
            from knn_pg._store import build

            yield from schema.is_installed(changing=True)  # An upgrade needs a transaction of its own.
            recipe = yield from restrict_new_recipe((yield from atomic(resolved())))
            if recipe.left_out:  # Before the model exists, in case warnings are errors.
                warnings.warn(shown_as(f"Not among the features: {reasons(recipe.left_out)}."), stacklevel=2)
            choose = (yield from _prepare_selection(recipe)) if auto or tuned or learned else None
            return (yield from build.create(recipe, replacing, choose))

        steps = existing.find_or_create(name, resolved, create, replace) if exist_ok else create(replace)
        return self._model((yield from guarded(steps)))

    @operation(reads=True)
    def model(self, name: str) -> Steps[M]:
        """The model of that name."""
        return self._model((yield from guarded(catalog.get(name))))

    @operation(reports=True)
    def models(self) -> Steps[list[str]]:
        """The names of all models."""
        return (yield from guarded(catalog.names()))

    @operation()
    def install(self) -> Steps[None]:
        """Install the knn schema, as the first `create_model` would. Run again, it repairs code and grants."""
        yield from guarded(schema.install())

    @operation()
    def upgrade(self) -> Steps[None]:
        """Bring the knn schema and every model up to this release, all or nothing, while searches and writes go on."""
        yield from guarded(schema.upgrade())

    @operation()
    def maintain(self, seconds: float | None = None) -> Steps[bool]:
        """Do all that this role's models need, or as much as fits into `seconds`. True once nothing is left."""
        if seconds is not None and not is_number(seconds, 0, float("inf")):
            raise InvalidInput(f"seconds is {seconds!r}. Give 0 or more.")

        def steps() -> Steps[bool]:
            return not (yield from schema.is_installed()) or (yield from schema.maintain(seconds))

        return (yield from guarded(steps()))

    @operation()
    def uninstall(self) -> Steps[None]:
        """Remove the knn schema and every model. Tables and pgvector stay."""
        yield from guarded(schema.uninstall())

    @operation()
    def _check(self) -> Steps[None]:
        yield from execute("SELECT")

    def _model(self, stored: Stored) -> M:
        """Models of one name share what this process has read of them."""
        handle = self._handles.setdefault(stored.recipe.name, Handle(stored))
        handle.model = stored
        return self._model_class(self._runner, handle)


@with_methods
class Database(BaseDatabase[Blocking, Model]):
    """Get one from `connect` or `embedded`. Threads and forked processes may share it."""

    _model_class = Model

    def __repr__(self) -> str:
        return "<knn_pg.Database>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections that knn_pg opened itself."""
        self._runner.close()


def connect(
    target: Any = None, *, replicas: Sequence[Any] = (), pool_size: int = POOL_SIZE, pool_timeout: float = POOL_TIMEOUT
) -> Database:
    """To a DSN (by default $KNN_PG_DSN), or through what the application has.

    That is a psycopg or psycopg2 connection or pool, a SQLAlchemy Engine, Connection or Session, or Django's.
    knn_pg works inside the transaction of a connection or session, and never ends it.
    Searches go to the `replicas`, if there are any and no such transaction is open.
    Each DSN gets up to `pool_size` connections, and a call waits `pool_timeout` seconds for a free one.
    """
    target = or_from_environment(target)
    database = Database(Runner(target, replicas, pool_size, pool_timeout), target if isinstance(target, str) else None)
    if database.dsn is not None:
        database._check()
    return database


def embedded() -> Database:
    """A private local Postgres, fetched and started on first use. It keeps its data under $KNN_PG_HOME."""
    from knn_pg._embedded import Server

    return connect(Server().start())


def or_from_environment(target: Any) -> Any:
    if target is None and not (target := os.environ.get("KNN_PG_DSN")):
        raise InvalidInput(
            "No server was named. Pass a DSN, set $KNN_PG_DSN, or use knn_pg.embedded() for a local one."
        )
    return target


def _is_auto(option: Any) -> bool:
    return isinstance(option, str) and option == "auto"


def _prepare_selection(recipe: Recipe) -> Steps[Callable[[Recipe, Any], Recipe]]:
    """Return the callback that selects the automatic options once the build has read the rows."""
    from knn_pg._store.groups import read_group_ranks
    from knn_pg._tuning.choosing import select_options

    group_ids = None
    if recipe.groups:
        group_ids = yield from read_group_ranks(recipe, (yield from catalog.row_sql(recipe)), recipe.groups)
    return lambda recipe, rows: select_options(
        recipe, rows.examples(recipe, group_ids and group_ids.look_up(rows.keys))
    )
