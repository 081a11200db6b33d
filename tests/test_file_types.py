"""Types that are inferred from a file's cells, and the hints for cells that fit none."""

import ast
import io
import re
from datetime import date, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from file_reading import read_column, read_columns, read_table

from knn_pg.errors import InvalidInput

pytestmark = pytest.mark.filterwarnings("ignore:.*was taken for the header")


def get_error_message(text, **options):
    with pytest.raises(InvalidInput) as error:
        read_columns(text, **options)
    return str(error.value)


@pytest.mark.parametrize(
    "fields",
    [
        ["none", "yes"],
        ["None", "Yes", "No"],
        ["nil", "y", "n"],
        ["none", "true", "false"],
        ["-", "yes"],
        ["?", "no"],
        ["NO", "NA"],
    ],
)
def test_labels_beside_boolean_words_are_kept(fields):
    assert read_column(*fields) == fields


def test_missing_markers_among_booleans_are_null():
    assert read_column("True", "None") == [True, None]
    assert read_column("y", "n", "?") == [True, False, None]
    assert read_column("yes", "NA", "") == [True, None, None]
    assert read_column("yes", "none", na_values=["none"]) == [True, None]


@pytest.mark.parametrize("word", ["none", "nil"])
def test_none_among_numbers_is_rejected_because_it_may_mean_zero(word):
    with pytest.raises(InvalidInput, match=rf"line 3, column 'x' holds '{word}'.*na_values=\['{word}'\]"):
        read_column("1", word, "2")
    assert read_column("1", "None") == [1, None]
    assert read_column("2024-01-31", word) == [date(2024, 1, 31), None]


@pytest.mark.parametrize(
    "template",
    [
        "[{}.  {}. ]",
        "[ {}\n  {}]",
        "[{}.0e+00 {}.0e+00]",
        "{{{}.0,{}.0}}",
        "{{{},{}}}",
        "({}.0, {}.0)",
        "({}.0,{}.0)",
        "c({}, {})",
        "[{};{}]",
        "[[{}. {}.]]",
        "array([{}., {}.], dtype=float32)",
        "tensor([{}., {}.], device='cuda:0')",
        "[np.float32({}.0), np.float32({}.0)]",
    ],
)
def test_vector_notations_give_the_same_column(template):
    assert read_column(template.format(1, 0), "", template.format(0, -1)) == [[1, 0], None, [0, -1]]


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("has_id", [False, True])
@pytest.mark.parametrize("dimensions", [2, 3, 40])
def test_numpy_arrays_saved_by_pandas_are_vectors(dimensions, has_id, index):
    matrix = np.random.default_rng(0).normal(size=(4, dimensions)).round(3)
    frame = pd.DataFrame({"id": range(4), "v": list(matrix)})[["id", "v"] if has_id else ["v"]]
    assert np.array(read_columns(frame.to_csv(index=index))["v"]) == pytest.approx(matrix)


@pytest.mark.parametrize("empty", ["[]", "{}", "[nan,nan]", "[nan nan]", "{NULL,NULL}", "[None, None]", "None"])
def test_vector_without_numbers_is_null(empty):
    assert read_column(empty, empty, "[1,2]") == [None, None, [1, 2]]


def test_empty_and_nan_lists_in_a_frame_are_null_vectors():
    frame = pd.DataFrame({"v": [[1.0, 2.0], [], [np.nan, np.nan], None], "ragged": [[1.0], [], [2.0, 3.0], None]})
    table = read_table(frame)
    assert table.to_pydict() == {"v": [[1, 2], None, None, None], "ragged": [[1], [], [2, 3], None]}
    assert table["v"].type.list_size == 2


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("[1,nan]", "finite"),
        ("[1 inf]", "finite"),
        ("[0.1 0.2 ... 0.9]", r"'\.\.\.' replaces elements"),
        ("[1,5 2,5]", "a vector such as"),
        ("failed", "a vector such as"),
        ("[5]", "2 numbers.*'x': 'tags'"),
        ("[123456789,5]", "single precision.*'x': 'tags'"),
    ],
)
def test_invalid_vector_is_rejected_with_its_line(field, message):
    with pytest.raises(InvalidInput, match=f"line 4, column 'x'.*{message}"):
        read_column("[1,2]", "[3,4]", field)


@pytest.mark.parametrize(
    "fields",
    [["[0,5]", "(5,10]"], ["{1,2,3}", "{4}"], ["[]", "[]"], ["[a b]", "[c d]"], ["1:50", "1:200"], ["16:9", "4:3"]],
)
def test_bins_sets_and_ratios_stay_text(fields):
    assert read_column(*fields) == fields


def test_numpy_arrays_of_labels_are_split_into_tags():
    fields = [str(np.array(["a b", "it's"])), str(np.array([1, 22])), "['a b']"]
    assert read_column(*fields, types={"x": "tags"}) == [["a b", "it's"], ["1", "22"], ["a b"]]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (["06:00:00", "NA", "18:00:01.5"], [time(6), None, time(18, 0, 1, 500_000)]),
        (["6:05", "18:00"], [time(6, 5), time(18)]),
        (["12:05 AM", "6 pm", "12:30\u202fPM", "7.15 p.m."], [time(0, 5), time(18), time(12, 30), time(19, 15)]),
        (["06:00", "24:00"], [timedelta(hours=6), timedelta(days=1)]),
        (["1:30:00", "26:00:00", "-0:30:00"], [timedelta(hours=hours) for hours in (1.5, 26, -0.5)]),
        (["0 days 06:00:00", "-1 days +23:00:00"], [timedelta(hours=6), timedelta(hours=-1)]),
        (["1 day, 2:00:00", "0:30:00", "2 days"], [timedelta(hours=hours) for hours in (26, 0.5, 48)]),
    ],
)
def test_times_and_durations_are_inferred(fields, expected):
    assert read_column(*fields) == expected


def test_declared_time_accepts_spellings_that_resemble_dates_and_numbers():
    expected = [time(18, 5, 10), time(18, 5), time(18, 5), time(6, 0)]
    assert read_column("18.05.10", "18.05", "18h05", "0600", types={"x": "time"}) == expected
    assert read_column("45:30", types={"x": "interval"}) == [timedelta(hours=45.5)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (["06.00.00", "18.45.10"], "'x': 'time'"),
        (["3:45", "45:30"], "line 3.*hours and minutes.*'x': 'interval'"),
        (["06:00", "07:00", "closed"], r"line 4.*not a time of day.*na_values=\['closed'\]"),
        (["6:00 PM", "13:00 PM"], "line 3.*not a time of day"),
    ],
)
def test_invalid_or_ambiguous_time_is_rejected(fields, message):
    with pytest.raises(InvalidInput, match=message):
        read_column(*fields)


@pytest.mark.parametrize(
    ("template", "values"),
    [
        ("{} min", range(60, 200)),
        ("{}min", range(60, 200)),
        ("{} kg", [1.5, 2.25]),
        ("{} °C", [-1.5, 20.25]),
        ("USD {}", [1.5, 2.25]),
        ("₹{}", range(60, 200)),
        ("{:,} km/h", [1200.5, 2.25]),
    ],
)
def test_hint_for_a_unit_is_short_and_yields_the_numbers(template, values):
    text = "n,x\n" + "".join(f'a,"{template.format(value)}"\n' for value in values)
    message = get_error_message(text)
    assert len(message) < 200 and "na_values" not in message
    types = ast.literal_eval(re.search(r"types=({.*?})", message)[1])
    assert read_columns(text, types=types)["x"] == list(values)


def test_declared_number_reads_plural_units_and_accounting_signs():
    assert read_column("1 year", "2 years", types={"x": "integer"}) == [1, 2]
    assert read_column("(1,200.50)", "3-", "4", types={"x": "decimal"}) == [Decimal("-1200.5"), -3, 4]
    assert "types={'x': 'integer'}" in get_error_message("n,x\na,1\nb,(2)\n")


@pytest.mark.parametrize("fields", [["2 kg", "500 g"], ["5k", "300"], ["1 m", "2 ms"], ["$1", "€2"]])
def test_declared_number_never_drops_units_that_differ(fields):
    with pytest.raises(InvalidInput, match="column 'x'"):
        read_column(*fields, types={"x": "number"})


def test_text_among_numbers_with_a_unit_is_reported_before_the_unit():
    text = "n,x\n" + "".join(f"a,{minutes} min\n" for minutes in range(60, 80)) + "a,unknown\n"
    assert re.search(r"line 22.*na_values=\['unknown'\]", get_error_message(text))
    assert read_columns(text, na_values=["unknown"], types={"x": "integer"})["x"] == [*range(60, 80), None]


@pytest.mark.parametrize("field", ["2 h", "95"])
def test_number_in_another_unit_is_reported(field):
    text = "n,x\n" + "".join(f"a,{minutes} min\n" for minutes in range(60, 80)) + f"a,{field}\n"
    assert f"line 22, column 'x' holds '{field}', which is not a number in 'min'" in get_error_message(text)


def test_numbers_with_a_sign_in_some_rows_are_not_offered_as_missing():
    assert "na_values" not in get_error_message("n,x\na,5%\na,6\na,7\n")
    assert "types={'x': 'integer'}" in get_error_message("n,x\na,$5\na,6\na,$7\n")
    assert read_column("$5", "6", "$7", types={"x": "integer"}) == [5, 6, 7]


def test_many_distinct_invalid_values_are_not_offered_as_missing():
    text = "n,x\n" + "a,1.5\n" * 50 + "".join(f"a,about {number}\n" for number in range(30))
    assert "na_values" not in get_error_message(text)


def test_fullwidth_digits_are_numbers():
    assert read_column("\uff11\uff12\uff0e\uff15", "3") == [12.5, 3]


def test_row_of_units_is_named():
    message = get_error_message("name,weight,height\n,kg,cm\na,1,2\nb,3,5\n")
    assert "holds units" in message and "na_values" not in message


SALES = "day,units,revenue\n2024-01-01,50,100\n2024-01-02,60,200\n2024-01-03,70,300\n"


@pytest.mark.parametrize("first_value", ["2024-01-0", "", "shop "])
@pytest.mark.parametrize(
    "footer",
    [
        "Total,180,600\n",
        "TOTAL (3 rows):,180,600\n",
        "Yhteensä,180,600\n",
        ",180,600\n",
        "Average,60,200\n",
        "Total,180,600\nAverage,60,200\n",
        "Total,180,600\n,,\nSource: the till,,\n",
        "Source: the till,,\n",
    ],
)
def test_footer_is_rejected_with_the_option_that_excludes_it(first_value, footer):
    clean = SALES.replace("2024-01-0", first_value)
    message = get_error_message(clean + footer)
    assert "line 5" in message and "na_values" not in message
    row_count = int(re.search(r"footer=(\d)", message)[1])
    assert read_columns(clean + footer, footer=row_count) == read_columns(clean)


def test_total_that_does_not_add_up_is_never_offered_as_missing():
    assert "footer=1" in get_error_message(SALES + "Total,999,999\n")
    assert "footer=1" in get_error_message(SALES + "End of report,,\n")
    assert "na_values" not in get_error_message(SALES + "Subtotal,180,600\n2024-02-01,1,2\n")


@pytest.mark.parametrize(
    "text",
    [
        "title,year,stars\nUp,1989,4\nBig,1991,5\nTotal Recall,1990,3\n",
        "rating,year,price\nGood,2024,4\nPoor,2024,5\nAverage,2024,7\n",
        "name,n\na,1\nb,2\nc,3\nd,6\n",
    ],
)
def test_last_row_that_resembles_a_footer_is_loaded(text):
    assert read_table(io.StringIO(text)).num_rows == text.count("\n") - 1
