"""Match a page's lines with stored lines, after an editor may have renamed it, changed its ids or moved its points."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from htrkit.core.archives import compute_checksum
from htrkit.document.geometry import Points
from htrkit.document.page import Page, TextLine
from htrkit.provenance.markup import compute_digest
from htrkit.provenance.store import PageKey, StoredLine, find_candidate_pages

_POINT_TOLERANCE = 2.5  # pixels
_MIN_TEXT_MATCHES = 3  # to identify a page by its texts alone


@dataclass
class LineMatches:
    """Sets of indices into `Page.lines`."""

    unchanged: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))  # by the stored TextSource
    edited: set[int] = field(default_factory=set)  # at the position of a predicted or checked line, with any text


def create_page_key(page: Page) -> PageKey:
    image = str(page.image_path)
    with suppress(OSError):
        image = str(compute_checksum(page.image_path))
    frame = f"#{page.frame_index or 0}"
    names = (image + frame, page.image_path.stem + frame, page.recognizer)
    image_digest, name_digest, recognizer_digest = map(compute_digest, names)
    return PageKey(image_digest, name_digest, recognizer_digest, *map(float, page.size or (0, 0)))


def create_stored_line(line: TextLine, source: str, text: str) -> StoredLine:
    outline = next((points for points in (line.polygon, line.baseline) if len(points)), np.zeros((1, 2)))
    box = [outline.min(0), outline.max(0)]
    ends = line.baseline[[0, -1]] if len(line.baseline) else box
    return StoredLine(source, compute_digest(text), np.array([*box, *ends], np.float32))


def match_lines(page: Page) -> LineMatches:
    """Weak evidence that a stored page is this page can make a line model-labelled, but never a label."""
    key, matches = create_page_key(page), LineMatches()
    lines = {index: create_stored_line(line, "", line.text) for index, line in enumerate(page.lines) if line.text}
    for stored_key, stored_lines in find_candidate_pages(key, {line.digest for line in lines.values()}):
        scale = np.divide(key[3:], stored_key[3:]) if key.width and stored_key.width else 1.0
        stored_by_digest = defaultdict(list)
        for stored in stored_lines:
            stored_by_digest[stored.digest].append(stored._replace(points=stored.points * scale))
        text_matches = [(index, stored) for index, line in lines.items() for stored in stored_by_digest[line.digest]]
        overlaps = [(index, stored) for index, stored in text_matches if _overlaps(lines[index].points, stored.points)]
        has_same_points = any(_has_same_points(lines[index].points, stored.points) for index, stored in overlaps)
        has_same_name = key.name == stored_key.name
        is_same_page = key.image == stored_key.image or (has_same_name and has_same_points)
        text_count = len({stored.digest for _, stored in text_matches})
        has_same_texts = text_count >= max(_MIN_TEXT_MATCHES, min(len(lines), len(stored_lines)) / 2)
        if not (is_same_page or has_same_points or has_same_texts or (has_same_name and overlaps)):
            continue
        is_displaced = has_same_texts and 2 * len(overlaps) < text_count  # the page was cropped or rotated
        for index, stored in text_matches if is_displaced else overlaps:
            if stored.source == "htrkit" or (is_same_page and not is_displaced):
                matches.unchanged[stored.source].add(index)
        points = [line.points * scale for line in stored_lines if line.source != "person"]
        if points and key.recognizer in (stored_key.recognizer, compute_digest("")):  # no other recognizer ran since
            stacked_points = np.stack(points)
            matches.edited.update(index for index, line in lines.items() if _overlaps(line.points, stacked_points))
    return matches


def _overlaps(points: Points, other_points: Points) -> bool:
    """Return whether the center of the box lies in one of the other boxes, or the reverse."""
    box, other_box = points[:2], other_points[..., :2, :]
    distance = np.abs(box.mean(0) - other_box.mean(-2))
    extent = np.maximum(np.ptp(box, axis=0), np.ptp(other_box, axis=-2))
    return bool((distance <= extent / 2 + _POINT_TOLERANCE).all(-1).any())


def _has_same_points(points: Points, other_points: Points) -> bool:
    """Return whether the bounding boxes or the baselines coincide."""
    return bool((np.abs(points - other_points).reshape(2, 4) <= _POINT_TOLERANCE).all(1).any())
