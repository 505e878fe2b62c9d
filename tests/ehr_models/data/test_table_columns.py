import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ehr_models.data.tabular.columns import TextTable
from ehr_models.errors import InputError


def table(separator=",", **columns):
    return TextTable("a.csv", pd.DataFrame(columns, dtype="string"), row_word="line", separator=separator)


@given(
    st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=8),
    st.sampled_from([("", "."), (",", "."), ("'", "."), ("", ","), (".", ","), ("\N{NO-BREAK SPACE}", ",")]),
)
def test_numbers_survive_every_spelling(hundredths, marks):
    cells = [f"{n / 100:,.2f}".translate(dict(zip(map(ord, ",."), marks, strict=True))) for n in hundredths]
    assert list(table(x=cells).typed("x")) == [n / 100 for n in hundredths]


@pytest.mark.parametrize(
    ("separator", "cell", "other", "expected"),
    [
        (",", "1.234", "7", 1.234),
        (",", "1,234", "7.5", 1234),
        (";", "1,234", "7,5", 1.234),
        (";", "1.234", "7,5", 1234),
        (";", "1.234", "7.5", 1.234),
        (";", "0,234", "7", 0.234),
    ],
)
def test_the_file_settles_decimals_or_thousands(separator, cell, other, expected):
    assert table(separator, x=[cell], y=[other]).numbers("x")[0] == expected


@pytest.mark.parametrize(("separator", "cell"), [(",", "1,234"), (";", "1.234")])
def test_what_the_file_does_not_settle_is_refused(separator, cell):
    with pytest.raises(InputError, match="decimals or thousands"):
        table(separator, x=[cell], y=["7"]).numbers("x")


def test_a_dash_is_missing_only_among_numbers():
    np.testing.assert_array_equal(table(x=["12 %", "-", "n/a"]).typed("x"), [12, np.nan, np.nan])
    assert list(table(x=["+", "-", "None"]).typed("x")) == ["+", "-", "None"]


def test_numbers_outnumbered_by_one_word_are_still_numbers():
    with pytest.raises(InputError, match="'not done' \\(9 such"):
        table(x=["1.5", "2.5", *["not done"] * 9]).typed("x")


def test_letter_case_counts_only_when_nothing_else_differs():
    assert list(table(x=["Yes", "yes", "yes", "no"]).typed("x")) == ["yes", "yes", "yes", "no"]
    assert list(table(x=["AA", "Aa", "aa"]).typed("x")) == ["AA", "Aa", "aa"]
