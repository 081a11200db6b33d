"""A fit that holds row values stays closed to roles under row-level security until its owner shares it."""

import json
import re

import psycopg
import pytest
from servers import new_role
from upkeep import maintain, stored

import knn_pg
from knn_pg.errors import PermissionDenied

pytestmark = pytest.mark.installed

QUERY = {"age": 30, "employer": "SecretCorp"}
POLICY = "ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON t USING (tenant = 1)"
REVEALING_OPTIONS = {
    "minmax": {"scaling": "minmax"},
    "robust": {"scaling": {"age": "robust"}},
    "learned": {"scaling": "learned"},
    "stretched": {"scaling": "stretched"},
    "adjust": {"adjust": True},
}


@pytest.fixture
def tenant(sql):
    """A role that may SELECT the table t, in which only tenant 2 has the employer SecretCorp."""
    sql.execute("""
        CREATE TABLE t AS
        SELECT i AS id, 1 + i % 2 AS tenant, 20 + i % 41 + 0.0::float8 AS age,
               CASE WHEN i % 10 = 1 THEN 'SecretCorp' ELSE 'e' || i % 3 END AS employer,
               CASE WHEN i % 10 = 1 THEN 250000 ELSE 50000 + i END::float8 AS salary
        FROM generate_series(1, 400) i;
        ALTER TABLE t ADD PRIMARY KEY (id)""")
    with new_role(sql) as role:
        sql.execute(f"GRANT SELECT ON t TO {role}")
        yield role


def create_model(sql, table="t", **options):
    return knn_pg.connect(sql).create_model("m", table, ["age", "employer"], "salary", key="id", **options)


def regress(sql):
    return sql.execute("SELECT knn.regress('m', %s)", [json.dumps(QUERY)]).fetchone()[0]


def assert_denied(sql, model):
    """Returns the statement that the error's hint gives."""
    for call in (model.neighbors, model.explain, lambda row: model.predict([row]), lambda row: model.transform([row])):
        with pytest.raises(PermissionDenied, match="share_fit"):
            call(QUERY)
    for column in ("scaling", "space", "effects"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            sql.execute(f"SELECT {column} FROM {stored(sql, 'gate')}")
    with pytest.raises(psycopg.errors.InsufficientPrivilege) as error:
        regress(sql)
    assert "share_fit" in model.status().problem
    return re.search(r"SELECT .*;", error.value.diag.message_hint)[0]


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("name", REVEALING_OPTIONS)
def test_later_policy_denies_restricted_role_until_fit_is_shared(sql, tenant, name, index):
    model = create_model(sql, index=index, **REVEALING_OPTIONS[name])
    expected = regress(sql)
    sql.execute(f"{POLICY}; SET ROLE {tenant}")
    statement = assert_denied(sql, model)
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        sql.execute(statement)

    sql.execute("RESET ROLE")
    maintain(sql)
    assert regress(sql) == expected
    assert statement in model.status().problem
    sql.execute(statement)
    assert (regress(sql), model.status().problem) == (expected, None)
    sql.execute(f"SELECT knn.refresh('m'); SET ROLE {tenant}")
    assert {neighbor.key % 2 for neighbor in model.neighbors(QUERY)} == {0}
    assert model.predict([QUERY])[0] == pytest.approx(regress(sql))


@pytest.mark.parametrize("refresh", [lambda sql, model: model.refresh(), lambda sql, _: maintain(sql)])
def test_fit_stays_private_after_refresh_and_import(sql, tenant, refresh):
    model = create_model(sql, scaling="learned")
    export = model.export()
    sql.execute(POLICY)
    for change in (lambda: refresh(sql, model), lambda: (model.drop(), sql.execute(export))):
        change()
        sql.execute(f"SET ROLE {tenant}")
        assert_denied(sql, model)
        sql.execute("RESET ROLE")


@pytest.mark.parametrize("options", [{}, {"scaling": "log"}, {"scaling": {"age": {"centre": 0, "scale": 9}}}])
def test_means_and_deviations_are_shared_by_default(sql, tenant, options):
    model = create_model(sql, **options)
    sql.execute(f"{POLICY}; SET ROLE {tenant}")
    assert 50000 < regress(sql) < 51000
    assert model.predict([QUERY])[0] == pytest.approx(regress(sql))


def test_policy_beneath_a_view_denies_the_fit(sql, tenant):
    if sql.info.server_version < 150000:
        pytest.skip("security_invoker needs PostgreSQL 15")
    sql.execute(f"""
        CREATE VIEW inner_view WITH (security_invoker) AS TABLE t;
        CREATE VIEW v WITH (security_invoker) AS TABLE inner_view;
        GRANT SELECT ON v, inner_view TO {tenant}""")
    model = create_model(sql, "v", scaling="minmax")
    sql.execute(f"{POLICY}; GRANT pg_read_all_data TO {tenant}")
    maintain(sql)
    sql.execute(f"SET ROLE {tenant}")
    assert_denied(sql, model)
    assert sql.execute(f"SELECT scaling FROM {stored(sql, 'fit')}").fetchall() == []


def test_policy_beneath_a_materialized_view_does_not_deny_the_fit(sql, tenant):
    sql.execute(f"{POLICY}; CREATE MATERIALIZED VIEW v AS TABLE t; GRANT SELECT ON v TO {tenant}")
    model = create_model(sql, "v", scaling="minmax")
    expected = regress(sql)
    assert model.status().problem is None
    sql.execute(f"SET ROLE {tenant}")
    assert regress(sql) == expected


@pytest.mark.parametrize("comparison", ["<", ">="])
def test_condition_on_access_view_does_not_probe_the_fit(sql, tenant, comparison):
    """A condition that ran before the access check would reveal a value by whether the check fails."""
    create_model(sql, adjust=True)
    sql.execute(f"{POLICY}; SET ROLE {tenant}")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        sql.execute(f"SELECT FROM {stored(sql, 'gate')} WHERE (effects).width {comparison} 1")
