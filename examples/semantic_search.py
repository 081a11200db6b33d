"""Search support tickets by meaning, and route a new one to a team.

pip install sentence-transformers
python examples/semantic_search.py
"""

from pathlib import Path

from pyarrow import csv

import knn_pg

TICKETS = Path(__file__).with_name("tickets.csv")


def route(db, embed, text):
    """`embed` turns a list of texts into a matrix."""
    tickets = csv.read_csv(TICKETS)
    vectors = embed(tickets["text"].to_pylist())
    db.load(tickets.append_column("embedding", [vectors.tolist()]), table="example_tickets", replace=True)
    model = db.create_model(
        "example_tickets", "example_tickets", ["embedding"], "team", metric="cosine", k=3, replace=True
    )
    query = embed([text])
    for neighbor in model.neighbors(query[0], columns=["text"]):
        print(f"{neighbor.distance:.2f}  {neighbor.row['text']}")
    return model.predict(query)[0]


if __name__ == "__main__":
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    print("Team:", route(knn_pg.embedded(), encoder.encode, "Where is my package? It is a week late"))
