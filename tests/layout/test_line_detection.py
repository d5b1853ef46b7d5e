from pathlib import Path

import cv2
import numpy as np
import pytest

from htrkit.document.cropping import crop_line
from htrkit.document.geometry import LineGeometry
from htrkit.evaluation.segmentation import match_baselines
from htrkit.layout import line_detection
from htrkit.layout.segmentation import load_segmenter, segment_page
from tests.scan_factories import LINE_SPACING, render_scan


@pytest.fixture(scope="module")
def detector():
    return load_segmenter()


def assert_lines_in_order(detector, image, expected_baselines, scale=1):
    page = segment_page(detector, np.ascontiguousarray(image), "page", Path("page.png"))
    baselines, tolerance = [line.baseline for line in page.lines], scale * LINE_SPACING / 2
    assert len(baselines) == len(expected_baselines)
    assert match_baselines(expected_baselines, baselines, tolerance) == [(i, i) for i in range(len(baselines))]
    for baseline, expected in zip(baselines, expected_baselines, strict=True):
        assert (baseline[-1] - baseline[0]) @ (expected[-1] - expected[0]) > 0
    return page


@pytest.mark.parametrize("scale", [0.6, 7])
def test_two_columns_are_found_at_any_resolution(detector, scale):
    image, baselines = render_scan(column_count=2)
    resized = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA if scale < 1 else None)
    page = assert_lines_in_order(detector, resized, [baseline * scale for baseline in baselines], scale)
    assert [len(region.lines) for region in page.regions] == [6, 6]


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_rotated_page_keeps_its_coordinates_and_reading_order(detector, quarter_turns):
    image, baselines = render_scan()
    for _ in range(quarter_turns):
        baselines = [np.stack([points[:, 1], image.shape[1] - 1 - points[:, 0]], axis=1) for points in baselines]
        image = np.rot90(image)
    assert assert_lines_in_order(detector, image, baselines).orientation == 90 * quarter_turns


def test_slanted_faint_page_with_dark_border_and_show_through(detector):
    image, baselines = render_scan()
    reverse = cv2.GaussianBlur(np.roll(render_scan(seed=1)[0][:, ::-1], 12, axis=0), (0, 0), 1.5)
    degraded = (215 - 0.5 * (215.0 - image) - 0.15 * (215.0 - reverse)).astype(np.uint8)
    transform = cv2.getRotationMatrix2D((190, 140), 12, 1) + np.array([[0, 0, 50], [0, 0, 50]])
    scan = cv2.warpAffine(degraded, transform, (480, 380), borderValue=(15,))
    assert_lines_in_order(detector, scan, [cv2.transform(points[None], transform)[0] for points in baselines])


def test_polygons_contain_the_ink_and_can_be_cropped(detector):
    image, baselines = render_scan()
    page, mask = assert_lines_in_order(detector, image, baselines), np.zeros_like(image)
    for line in page.lines:
        cv2.fillPoly(mask, [line.polygon.astype(np.int32)], [1])
        assert np.ptp(line.polygon[:, 1]) < 1.6 * LINE_SPACING
        assert crop_line(image, LineGeometry(line.polygon, line.baseline, page.size)).min() < 100
    assert mask[image < 128].mean() > 0.98


def test_lines_continue_across_tiles(detector, monkeypatch):
    monkeypatch.setattr(line_detection, "_TILE_SIZE", 192)
    assert_lines_in_order(detector, *render_scan())


@pytest.mark.parametrize("shape", [(1, 1), (3, 5000), (200, 150)])
def test_blank_page_has_no_lines(detector, shape):
    paper = np.random.default_rng(0).integers(190, 200, shape, np.uint8)
    assert segment_page(detector, paper, "page", Path("page.png")).regions == ()
