import csv
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from htrkit.core.formatting import format_count, format_minutes
from htrkit.core.table_cells import escape_cell, format_table_row, unescape_cell

FRAGMENTS = [*"='\"+-@,; \t\n\r\\a\x1b\x85\u2028\u202e\ud800", "x1b", "x5c", "x3d", "u202e"]
TEXTS = st.text() | st.lists(st.sampled_from(FRAGMENTS)).map("".join)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(TEXTS, min_size=2, max_size=3))
def test_row_round_trips_and_has_no_formula_or_control_character(texts):
    row = format_table_row(texts)
    (cells,) = csv.reader(row.encode().decode().splitlines(), delimiter="\t")
    assert [unescape_cell(cell) for cell in cells] == texts
    for cell in cells:
        assert not re.search("[\x00-\x1f\x7f-\x9f\u202e]|[,;]=", cell)
        assert not cell.lstrip().startswith(tuple("=+-@"))


@pytest.mark.parametrize("text", ["'tis", r"C:\new\table", r"\xe9", "a = b - c", 'said "no"', "שלום"])
def test_ordinary_text_is_unchanged_in_both_directions(text):
    assert escape_cell(text) == unescape_cell(text) == text


def test_quantities_are_pluralized_and_rounded():
    assert [format_count(count, "page") for count in (0, 1, 1200)] == ["0 pages", "1 page", "1,200 pages"]
    expected = ["under 1 second", "21 seconds", "1 minute", "1.5 minutes", "90 minutes"]
    assert [format_minutes(minutes) for minutes in (0.001, 0.3432, 0.999, 1.52, 90)] == expected
