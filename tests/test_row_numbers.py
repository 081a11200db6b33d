"""features="*" leaves out row numbers, and keeps integer measurements."""

import numpy as np
import pandas as pd
import pytest

pytestmark = [pytest.mark.installed, pytest.mark.filterwarnings("ignore:Not among the features")]


@pytest.mark.parametrize("row_count", [60, 400, 12_000])
def test_row_numbers_are_left_out_and_measurements_are_kept(db, row_count):
    rng = np.random.default_rng(0)

    def sample_numbers(fraction):
        return rng.permutation(int(row_count / fraction))[:row_count] + 1

    row_numbers = {
        "after_split": sample_numbers(0.75),
        "after_sampling": sample_numbers(1 / 3),
        "after_filter": np.sort(sample_numbers(0.01)),
        "from_offset": sample_numbers(0.6) + 10**15,
        "two_blocks": rng.permutation(np.arange(row_count) + 10**6 * (np.arange(row_count) > 20)),
        "with_repeated_rows": np.resize(sample_numbers(0.9)[: row_count - row_count // 60], row_count),
        "rownames": sample_numbers(0.01),
        "Unnamed: 0": rng.integers(0, row_count * 2, row_count),
        "row_number": sample_numbers(0.5).astype(float),
        "index": sample_numbers(0.01),
    }
    measurements = {
        "age": rng.integers(18, 90, row_count),
        "price": rng.lognormal(12, 1, row_count).astype(int),
        "sorted_population": np.sort(rng.lognormal(13, 1.5, row_count).astype(int)),
        "uniform": rng.integers(0, row_count * 10, row_count),
        "weight": rng.normal(row_count * 20, row_count * 3, row_count).astype(int),
        "sorted_epoch": np.sort(rng.integers(16 * 10**8, 17 * 10**8, row_count)),
        "seq": rng.integers(1, 9, row_count),
    }
    db.load(pd.DataFrame(row_numbers | measurements), "t")
    model = db.create_model("m", "t", "*", index=False)
    assert model.features == list(measurements)
    assert model.status().left_out == dict.fromkeys(row_numbers, "is a unique id")
