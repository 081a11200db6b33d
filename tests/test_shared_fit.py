"""Under row-level security, a fit that can reveal hidden rows requires shared_fit=True."""

import asyncio

import pytest

import knn_pg
from knn_pg import aio
from knn_pg.cli import main

pytestmark = pytest.mark.installed

FEATURES = ["age", "employer"]
REVEALING_OPTIONS = [
    *({"scaling": scaling} for scaling in ("minmax", "robust", "learned", "stretched", {"age": "minmax"})),
    {"adjust": True},
    {"adjust": True, "auto": True},
]


@pytest.fixture(autouse=True)
def staff_table(sql):
    sql.execute("""
        CREATE TABLE staff (id int PRIMARY KEY, tenant int, age float8, employer text, salary float8);
        INSERT INTO staff SELECT i, i % 2, i % 41, 'e' || i % 7, 100 * (i % 41) + 900 * (i % 7)
        FROM generate_series(1, 200) i""")


def enable_row_security(sql):
    sql.execute("ALTER TABLE staff ENABLE ROW LEVEL SECURITY")


def get_recipe_json(sql, name):
    return sql.execute("SELECT knn._describe(%s) -> 'recipe'", [name]).fetchone()[0]


@pytest.mark.parametrize("table", ["staff", "outer_view"])
def test_revealing_options_are_rejected(db, sql, table):
    enable_row_security(sql)
    sql.execute("CREATE VIEW inner_view AS TABLE staff; CREATE VIEW outer_view AS TABLE inner_view")
    for options in REVEALING_OPTIONS:
        with pytest.raises(knn_pg.InvalidInput, match=r"staff has row-level security.*shared_fit=True"):
            db.create_model("m", table, FEATURES, "salary", key="id", **options)
    assert db.models() == []
    for scaling in ("standard", "log", "none", {"age": {"centre": 20, "scale": 5}}):
        db.create_model("m", table, FEATURES, "salary", key="id", scaling=scaling, replace=True)


def test_auto_skips_revealing_candidates_unless_fit_is_shared(db, sql):
    enable_row_security(sql)
    restricted = db.create_model("restricted", "staff", FEATURES, "salary", auto=True)
    assert (restricted.status().scaling["age"], restricted.status().adjust) == ("standard", False)
    shared = db.create_model("shared", "staff", FEATURES, "salary", auto=True, shared_fit=True)
    shared.refresh()
    assert shared.status().adjust and get_recipe_json(sql, "shared")["shared_fit"] is True
    assert restricted.evaluate(2).mae > 3 * shared.evaluate(2).mae


def test_tune_rejects_revealing_candidates_only_with_apply(db, sql):
    enable_row_security(sql)
    model = db.create_model("m", "staff", FEATURES, "salary")
    for options in ({"scaling": ["standard", "robust"]}, {"adjust": True}):
        model.tune(k=[3], **options)
        with pytest.raises(knn_pg.InvalidInput, match=r"knn\.share_fit\(E?'m'\)"):
            model.tune(k=[3], apply=True, **options)
    model.tune(k=[3], scaling=(name for name in ["standard", "log"]), apply=True)
    assert model.k == 3
    shared = db.create_model("shared", "staff", FEATURES, "salary", shared_fit=True)
    shared.tune(k=[3], adjust=True, apply=True)
    assert shared.recipe.adjust


def test_refresh_and_exist_ok_succeed_after_row_security_is_enabled(db, sql):
    model = db.create_model("m", "staff", FEATURES, "salary", scaling="minmax")
    enable_row_security(sql)
    model.refresh()
    assert db.create_model("m", "staff", FEATURES, "salary", scaling="minmax", exist_ok=True).recipe == model.recipe
    with pytest.raises(knn_pg.AlreadyExists, match="differs in shared_fit"):
        db.create_model("m", "staff", FEATURES, "salary", scaling="minmax", shared_fit=True, exist_ok=True)


def test_exist_ok_compares_shared_fit_only_if_given(db):
    db.create_model("m", "staff", FEATURES, "salary", shared_fit=True)
    assert db.create_model("m", "staff", FEATURES, "salary", exist_ok=True).recipe.shared_fit
    with pytest.raises(knn_pg.AlreadyExists, match="differs in shared_fit"):
        db.create_model("m", "staff", FEATURES, "salary", shared_fit=False, exist_ok=True)
    with pytest.raises(knn_pg.InvalidInput, match="shared_fit must be True or False, got 'no'"):
        db.create_model("invalid", "staff", FEATURES, "salary", shared_fit="no")


def test_cli_and_aio_store_shared_fit_and_groups(sql, dsn, capsys):
    enable_row_security(sql)
    arguments = ["create", "cli", "--table", "staff", "--features", "age", "--target", "salary", "--scaling", "minmax"]
    assert main([*arguments, "--dsn", dsn]) != 0
    assert "--shared-fit" in capsys.readouterr().err
    assert main([*arguments, "--shared-fit", "--groups", "employer", "--dsn", dsn]) == 0

    async def create_model():
        async with await aio.connect(dsn) as db:
            await db.create_model("aio", "staff", "age", "salary", adjust=True, shared_fit=True, groups="employer")

    asyncio.run(create_model())
    for name in ("cli", "aio"):
        recipe = get_recipe_json(sql, name)
        assert recipe["shared_fit"] is True
        assert recipe["groups"] == [{"name": "employer", "form": "text", "type": "text", "declared": "text"}]
