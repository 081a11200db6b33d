"""The example application runs, and its tenants never see each other."""

import runpy
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest
from fastapi.testclient import TestClient

import knn_pg

EXAMPLE = Path(__file__).parent.parent / "examples" / "shop_api.py"


class Shop:
    def __init__(self, client):
        self.client = client

    def put(self, tenant, id, name, price, **more):
        product = {"name": name, "brand": name, "category": "kitchen", "price": price, **more}
        assert self.client.put(f"/{tenant}/products/{id}", json=product).status_code == 204

    def delete(self, tenant, id):
        assert self.client.delete(f"/{tenant}/products/{id}").status_code == 204

    def similar(self, tenant, id, **wishes):
        """The names, or else the status."""
        reply = self.client.get(f"/{tenant}/products/{id}/similar", params=wishes)
        return [each["name"] for each in reply.json()] if reply.is_success else reply.status_code


@pytest.fixture
def start(dsn, sql, monkeypatch):
    monkeypatch.setenv("KNN_PG_DSN", dsn)
    app = runpy.run_path(str(EXAMPLE), run_name=__name__)["app"]

    @contextmanager
    def started():
        with TestClient(app) as client:
            yield Shop(client)

    yield started
    with suppress(psycopg.errors.DependentObjectsStillExist):  # Another database of the server may use the role.
        sql.execute("RESET ROLE; DROP OWNED BY shop_app; DROP ROLE shop_app")


def test_the_shop_finds_similar_products_as_they_come_and_go(start):
    with start() as shop:
        shop.put(1, 1, "mug", 10)
        assert shop.similar(1, 1) == []
        shop.put(1, 2, "pen", 10, category="office")
        shop.put(1, 3, "pan", 40)
        shop.put(1, 4, "sold out", 10, stock=0)
        assert shop.similar(1, 1) == ["pan", "pen"]
    with start() as shop:
        shop.put(1, 5, "cup", 9)
        assert shop.similar(1, 1) == ["cup", "pan", "pen"]
        shop.delete(1, 3)
        assert (shop.similar(1, 1), shop.similar(1, 3)) == (["cup", "pen"], 404)
        shop.put(1, 3, "pan", 10)
        assert shop.similar(1, 1) == ["pan", "cup", "pen"]


def test_a_shopper_narrows_the_search(start):
    with start() as shop:
        shop.put(1, 1, "mug", 10)
        shop.put(1, 2, "cup", 11, brand="acme", tags=["eco"])
        shop.put(1, 3, "jug", 12, brand="acme", attrs={"colour": "red"})
        shop.put(1, 4, "pot", 13, brand="acme", tags=["eco", "new"], attrs={"colour": "red"})
        shop.put(1, 5, "egg", 5, attrs={"colour": "blue"})
        for wishes, names in [
            ({}, ["cup", "jug", "egg"]),
            ({"per_brand": 3, "k": 3}, ["cup", "jug", "pot"]),
            ({"tag": ["eco"]}, ["cup", "pot"]),
            ({"tag": ["eco", "new"]}, ["pot"]),
            ({"colour": "red"}, ["jug", "pot"]),
            ({"unlike": [4]}, ["cup", "egg"]),
            ({"unlike": [2**31]}, 422),
        ]:
            assert shop.similar(1, 1, **wishes) == names


def test_tenants_never_see_each_other(start, sql):
    with start() as shop:
        for tenant in (1, 2):
            for id in (1, 2, 3):
                shop.put(tenant, id, f"{tenant}.{id}", 10 * id, stock=int((tenant, id) != (1, 2)))
        shop.put(2, 4, "2.4", 10)
        shop.delete(2, 3)
        shop.delete(1, 4)
        for _ in range(8):  # Past the point where statements are prepared and their plans kept.
            assert (shop.similar(1, 1), shop.similar(2, 1)) == (["1.3"], ["2.4", "2.2"])
        assert shop.similar(1, 4) == shop.similar(1, 1, unlike=[4]) == shop.similar(3, 1) == 404

    # Nor would a handler that asked for another tenant's rows get them.
    sql.execute("SET ROLE shop_app; SET shop.tenant = 1")
    model, query = knn_pg.connect(sql).model("shop_products"), {"category": "kitchen", "price": 10}
    assert [each.key for each in model.neighbors(query | {"tenant_id": 1})] == [(1, 1), (1, 2), (1, 3)]
    assert model.neighbors(query | {"tenant_id": 2}) == []
    for ask in (lambda: model.similar((2, 1)), lambda: model.similar((1, 1), unlike=[(2, 1)])):
        with pytest.raises(knn_pg.NotFound):
            ask()
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        sql.execute("INSERT INTO shop.stock VALUES (2, 9, 1)")
