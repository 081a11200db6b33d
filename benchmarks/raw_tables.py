"""Public tables as they come, with text, gaps and ids. Nothing here is stored in the repository."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn import datasets

from benchmarks.data import frame


class Raw(NamedTuple):
    rows: pd.DataFrame  # The target is the column of that name: text for classes, floats for amounts.

    @property
    def classes(self):
        return self.rows.target.dtype != float


def _public(package, item, target, drop=(), amount=False, most=None):
    rows = (
        frame(package, item)
        .drop(columns=["rownames", *drop])
        .rename(columns={target: "target"})
        .dropna(subset="target")
    )
    rows = rows.sample(min(most or len(rows), len(rows)), random_state=0).reset_index(drop=True)
    return Raw(rows.assign(target=rows.target.astype(float if amount else str)))


def _bundled(load):
    x, y = load(return_X_y=True)
    return Raw(pd.DataFrame(x).add_prefix("x").assign(target=y.astype(str)))


def _ames():
    rows = _public("modeldata", "ames", "Sale_Price", amount=True).rows
    return Raw(rows.assign(target=np.log(rows.target)))


def _noisy_concrete():
    rows = _public("modeldata", "concrete", "compressive_strength", amount=True).rows
    return Raw(rows.join(pd.DataFrame(np.random.default_rng(0).standard_normal((len(rows), 30))).add_prefix("noise")))


def _load_covid_testing():
    """Without `ct_result`, which is the test's own reading, and without the patients' ids and made-up names."""
    dropped = ["ct_result", "subject_id", "fake_first_name", "fake_last_name"]
    rows = _public("medicaldata", "covid_testing", "result", dropped).rows
    return Raw(rows[rows.target != "invalid"].reset_index(drop=True))


def _xor():
    x = np.random.default_rng(0).standard_normal((2000, 4))
    return Raw(pd.DataFrame(x).add_prefix("x").assign(target=(x[:, 0] * x[:, 1] > 0).astype(str)))


#: The method was developed on these.
DEVELOPED_ON = {
    "ames, log price": _ames,
    "hotel_rates": lambda: _public("modeldata", "hotel_rates", "avg_price_per_room", ["arrival_date"], True, 5000),
    "concrete, 30 noise columns": _noisy_concrete,
    "credit_data": lambda: _public("modeldata", "credit_data", "Status"),
    "mlc_churn": lambda: _public("modeldata", "mlc_churn", "churn"),
    "attrition": lambda: _public("modeldata", "attrition", "Attrition"),
    "Caravan": lambda: _public("ISLR", "Caravan", "Purchase"),
    "Sacramento": lambda: _public("modeldata", "Sacramento", "price", amount=True),
    "diamonds": lambda: _public("ggplot2", "diamonds", "price", amount=True),
    "cells": lambda: _public("modeldata", "cells", "class", ["case"]),
}
#: These were picked beforehand, and played no part in it.
UNSEEN = {
    "hpc_data, 4 classes": lambda: _public("modeldata", "hpc_data", "class"),
    "leaf_id_flavia, 32 classes": lambda: _public("modeldata", "leaf_id_flavia", "species"),
    "lending_club": lambda: _public("modeldata", "lending_club", "Class"),
    "CPS1988": lambda: _public("AER", "CPS1988", "wage", amount=True),
    "College": lambda: _public("ISLR", "College", "Grad.Rate", amount=True),
}
#: Two classes, of which one has 3 to 12% of the rows. They were fixed before calibration was developed on other tables.
RARE_CLASS = {
    "covid_testing": _load_covid_testing,
    "Default": lambda: _public("ISLR", "Default", "default"),
    "lending_club": UNSEEN["lending_club"],
    "Caravan": DEVELOPED_ON["Caravan"],
    "HMDA": lambda: _public("AER", "HMDA", "deny"),
    "nassCDS": lambda: _public("DAAG", "nassCDS", "dead", ["injSeverity", "caseid"]),  # The first implies the target.
    "stackoverflow": lambda: _public("modeldata", "stackoverflow", "Remote"),
    "email": lambda: _public("openintro", "email", "spam", ["time"]),  # As text, it is one category for each row.
}
#: The plain distance does well on these.
PLAIN = {
    "XOR": _xor,
    "digits": lambda: _bundled(datasets.load_digits),
    "iris": lambda: _bundled(datasets.load_iris),
}
