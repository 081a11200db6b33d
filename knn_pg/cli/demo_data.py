"""The demo's tables."""

import random

import pyarrow as pa

GENRES = ["action", "scifi", "romance", "comedy"]
MEASURES = ["sepal_length", "sepal_width", "petal_length", "petal_width"]

_FILMS = {
    "The Matrix": (9, 10, 2, 1),
    "Inception": (8, 9, 3, 2),
    "John Wick": (10, 2, 1, 1),
    "Blade Runner": (6, 10, 4, 1),
    "The Notebook": (1, 0, 10, 3),
    "Terminator": (9, 9, 3, 2),
    "Avatar": (8, 10, 5, 2),
    "Die Hard": (10, 1, 2, 4),
    "Interstellar": (5, 10, 6, 1),
    "Mad Max": (10, 7, 2, 2),
}


def films() -> pa.Table:
    rows = [{"title": title, **dict(zip(GENRES, scores, strict=True))} for title, scores in _FILMS.items()]
    return pa.Table.from_pylist(rows)


def iris() -> tuple[pa.Table, pa.Table]:
    """The flowers to learn from, and those to test on."""
    from sklearn.datasets import load_iris
    from sklearn.model_selection import train_test_split

    bundled = load_iris()
    table = pa.table([*bundled.data.T, bundled.target_names[bundled.target]], names=[*MEASURES, "species"])
    train, test = train_test_split(range(len(table)), test_size=0.3, random_state=42)
    return table.take(train), table.take(test)


def houses(count: int = 400) -> pa.Table:
    """Made up: the price rises with size and bedrooms, and falls with age."""
    chance = random.Random(0)
    rows = []
    for _ in range(count):
        beds, age = chance.randint(1, 6), chance.randint(0, 80)
        sqft = 700 + 200 * beds + chance.randint(0, 1400)
        price = 120_000 + 110 * sqft + 25_000 * beds - 2_000 * age + chance.gauss(0, 12_000)
        rows.append({"beds": beds, "sqft": sqft, "age": age, "price": round(price, -3)})
    return pa.Table.from_pylist(rows)
