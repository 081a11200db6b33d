"""What searches, explanations, evaluations and tunings return. Importing this loads no heavy library."""

from knn_pg.results.evaluation import Evaluation
from knn_pg.results.explanation import Explanation, Voter
from knn_pg.results.neighbor import Neighbor
from knn_pg.results.shapes import Output, Shape, Shapes
from knn_pg.results.status import Status
from knn_pg.results.tuning import Tuning
from knn_pg.results.written import Loaded, Predicted, Written

__all__ = [
    "Evaluation",
    "Explanation",
    "Loaded",
    "Neighbor",
    "Output",
    "Predicted",
    "Shape",
    "Shapes",
    "Status",
    "Tuning",
    "Voter",
    "Written",
]
