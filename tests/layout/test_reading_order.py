import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from htrkit.document.page import REGION_TYPES
from htrkit.layout.line_detection import DetectedLine
from htrkit.layout.reading_order import compute_reading_order
from tests.scan_factories import create_line_polygon


def make_line(left, right, y, region_type="MainZone"):
    baseline = np.array([[left, y], [right, y]], np.float32)
    return DetectedLine(baseline, create_line_polygon(baseline), region_type)


def make_column(left, right, top=100, line_count=10):
    return [make_line(left, right, top + 30 * row) for row in range(line_count)]


def rotate_line(line, degrees):
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    rotation = np.array([[cosine, sine], [-sine, cosine]], np.float32)
    return DetectedLine(line.baseline @ rotation, line.polygon @ rotation, line.region_type)


def sort_shuffled_lines(lines, orientation=0):
    """Return the indices of `lines` in reading order, computed from a shuffled copy."""
    permutation = np.random.default_rng(0).permutation(len(lines))
    blocks = compute_reading_order([lines[index] for index in permutation], orientation)
    return [int(permutation[index]) for block in blocks for index in block.line_indices]


LAYOUTS = {
    "heading over two columns": [
        make_line(200, 600, 50),
        *make_column(50, 380),
        *make_column(420, 750),
        make_line(50, 750, 430),
    ],
    "double page of two columns each": [line for left in (0, 340, 800, 1140) for line in make_column(left, left + 300)],
    "letter": [make_line(500, 750, 20), make_line(50, 200, 60), *make_column(50, 750), make_line(500, 700, 420)],
    "table": [make_line(left, left + 70, 100 + 30 * row) for row in range(6) for left in (0, 120, 240)],
    "page number and marginal note": [
        make_line(720, 750, 40, "NumberingZone"),
        *make_column(200, 750),
        *(make_line(20, 170, y, "MarginTextZone") for y in (160, 190)),
    ],
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(("degrees", "orientation"), [(0, 0), (8, 0), (90, 270), (183, 180)])
def test_order_is_independent_of_skew_and_orientation(name, degrees, orientation):
    lines = [rotate_line(line, degrees) for line in LAYOUTS[name]]
    assert sort_shuffled_lines(lines, orientation) == list(range(len(lines)))


def test_one_line_across_the_gutter_does_not_interleave_the_columns():
    left, right = make_column(50, 380, line_count=20), make_column(420, 750, line_count=20)
    left[10] = make_line(50, 750, 400)
    del right[10]
    assert [index for index in sort_shuffled_lines(left + right) if index != 10] == [*range(10), *range(11, 39)]


def test_vertical_note_follows_the_main_text_in_its_own_region():
    lines = [rotate_line(make_line(-400, -100, 20, "MarginTextZone"), -90), *make_column(100, 700)]
    blocks = [(block.region_type, block.line_indices) for block in compute_reading_order(lines)]
    assert blocks == [("MainZone", list(range(1, 11))), ("MarginTextZone", [0])]


@given(
    st.lists(
        st.tuples(
            st.integers(0, 900),
            st.integers(1, 400),
            st.integers(0, 900),
            st.sampled_from(REGION_TYPES[:1] * 6 + REGION_TYPES),
            st.sampled_from([0, 0, 0, 0, 20, 45, 90, 180]),
        ),
        max_size=40,
    )
)
def test_every_line_appears_once(rows):
    lines = [rotate_line(make_line(x, x + width, y, kind), degrees) for x, width, y, kind, degrees in rows]
    assert sorted(sort_shuffled_lines(lines)) == list(range(len(lines)))
