"""Latitude and longitude as one feature."""

import json

import numpy as np
import pandas as pd
import pytest
from answers import nearest
from sklearn.metrics.pairwise import haversine_distances
from support import force_path, index_use

import knn_pg
from knn_pg.reference import Reference

pytestmark = pytest.mark.installed

WHERE = ["lat", "lon"]
ASKED = [(90, 17), (-89.9, -100), (0, 180), (10.5, -179.99), (59.91, 10.75), (-59.9, -169.2), (1e-310, 0)]


def places(count, seed=0):
    rng = np.random.default_rng(seed)
    lat, lon = np.degrees(np.arcsin(rng.uniform(-1, 1, count))), rng.uniform(-180, 180, count)
    city = rng.random(count) < 0.5
    lat[city], lon[city] = (59.91 + rng.normal(size=city.sum()) / 500).round(4), 10.75
    lat[:6], lon[:6] = [90, 90, 0, 91, np.nan, 0], [0, 120, -180, 0, 0, 181]
    return pd.DataFrame({"lat": lat, "lon": lon, "size": rng.normal(size=count), "kind": rng.choice([*"ab"], count)})


@pytest.mark.parametrize(
    ("features", "options"),
    [
        ([], {}),
        ([], {"metric": "manhattan", "feature_weights": {"location": 2}}),
        (["kind", "size"], {"missing": "impute", "feature_weights": {"location": 3}}),
        (["size"], {"metric": "manhattan", "scaling": "robust"}),
        (["size"], {"metric": "chebyshev", "scaling": "none"}),
        (["kind"], {"scaling": "learned", "metric": "euclidean", "missing": "impute"}),
    ],
)
@pytest.mark.sampled
def test_every_path_finds_the_nearest_places_on_the_index(db, sql, monkeypatch, features, options):
    rows, added = places(2500), places(700, seed=1)
    db.load(rows, "t")
    model = db.create_model("m", "t", features, None if "size" in features else "size", location=WHERE, **options)
    shapes = model.shapes() if model.recipe.has_shapes else None
    db.load(added, "t", append=True)
    every = pd.concat([rows, added])
    for fitted_on in (rows, every):
        table, fitted_on = ({n: each[n].tolist() for n in features + WHERE} for each in (every, fitted_on))
        oracle = Reference(table, range(1, 3201), location=WHERE, fitted_on=fitted_on, shapes=shapes, **options)
        queries = [{"lat": lat, "lon": lon, "size": 0.2, "kind": "a"} for lat, lon in ASKED]
        queries += [queries[0] | {"lon": 500}] * ("missing" in options)
        wanted = [oracle.neighbors(query) for query in queries]
        assert [nearest(model, query) for query in queries] == wanted
        force_path(monkeypatch, "process")
        assert model.kneighbors(queries * 50)[1].tolist() == [[key for key, _ in each] for each in wanted] * 50
        assert index_use(sql, "SELECT * FROM knn.neighbors('m', %s)", json.dumps(queries[3])) == "cells"
        if shapes:
            break
        sql.execute("SELECT knn.refresh('m')")
    assert model.features == [*features, "location"] == list(model.explain(key=20).shares)
    assert (model.status().problem, model.status().skipped) == (None, 0 if "missing" in options else 6)


def test_alone_distances_and_radii_are_kilometres(db):
    rows = places(600)
    db.load(rows, "t")
    model, valid = db.create_model("m", "t", location=WHERE), rows[6:]
    far = 6371.0088 * haversine_distances(np.radians(valid[WHERE]), np.radians([[10, 179]]))[:, 0]
    found = [each for each in model.neighbors([10, 179], radius=3000) if each.key > 6]
    assert [each.distance for each in found] == pytest.approx(np.sort(far[far <= 3000]), rel=1e-6)
    assert (model.similar(1)[0][:2], model.neighbors([0, 180])[0][:2]) == ((2, 0), (3, 0))
    assert model.neighbors([-90, 0], k=597)[-1].distance == pytest.approx(20015.114)
    model.refresh()
    for ask in (model.neighbors, lambda row: model.kneighbors([row])):
        with pytest.raises(knn_pg.InvalidInput, match=r'"location".*out of range'):
            ask([95, 0])


def test_what_is_no_location_is_refused(db):
    db.load(places(100).assign(east=140.0), "t")
    for options, message in (
        ({"location": ["east", "lat"]}, r"swapped.*\['lat', 'east'\]"),
        ({"location": ["lat", "kind"]}, "two number columns"),
        ({"location": "lat"}, "two number columns"),
        ({"location": WHERE, "features": ["lat"]}, "twice"),
        ({"location": WHERE, "metric": "cosine"}, "no direction"),
        ({"location": WHERE, "feature_weights": {"lat": 2}}, "one feature"),
    ):
        with pytest.raises(knn_pg.InvalidInput, match=message):
            db.create_model("m", "t", **options)
