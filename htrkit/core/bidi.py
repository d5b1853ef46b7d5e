"""Conversion between the logical (reading) order of text and its visual (left-to-right) order in a line image.

Files and API results are in logical order. A recognizer scans from left to right, so it is trained on visual order:
the Unicode bidirectional algorithm's, with brackets mirrored and combining marks after their base character. A line's
base direction is that of most of its words, which, unlike its first letter, is the same in both orders.
"""

import re
import unicodedata
from collections import Counter
from functools import cache
from itertools import accumulate, groupby
from typing import NamedTuple

_RIGHT_TO_LEFT_BLOCKS = re.compile(
    "[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\U00010800-\U00010fff\U0001e800-\U0001efff]"
)
_LEVEL_PATTERN = re.compile(r"Level\(\s*(\d+)")
_JOINERS = "\u200c\u200d"


class DirectionalRun(NamedTuple):
    """A maximal substring of one embedding level."""

    clusters: list[slice]  # in logical order; each is a character with its combining marks and joiners
    is_right_to_left: bool

    @property
    def span(self) -> slice:
        return slice(self.clusters[0].start, self.clusters[-1].stop)


def has_right_to_left(text: str) -> bool:
    """Return whether `text` has a character of a right-to-left script. If not, both of its orders are equal."""
    return _RIGHT_TO_LEFT_BLOCKS.search(text) is not None


def is_right_to_left(text: str) -> bool:
    """Return whether the base direction of the line `text`, in either order, is right-to-left."""
    if not has_right_to_left(text):
        return False
    bidi_classes = (name for name in map(unicodedata.bidirectional, text) if name != "NSM")
    word_counts = Counter(name for name, _ in groupby(bidi_classes))
    return word_counts["R"] + word_counts["AL"] >= word_counts["L"]


def mirror_characters(text: str) -> str:
    """Replace each bracket or other paired symbol with its mirror image."""
    return text.translate(_load_mirror_table())


def split_directional_runs(text: str) -> list[DirectionalRun]:
    """Return the runs of the line `text`, from left to right."""
    clusters = _split_clusters(text)
    base_characters = "".join(text[cluster.start] for cluster in clusters)
    levels = (
        _resolve_levels(base_characters, is_right_to_left(text)) if has_right_to_left(text) else [0] * len(clusters)
    )
    runs = [
        (level, DirectionalRun([cluster for cluster, _ in group], level % 2 == 1))
        for level, group in groupby(zip(clusters, levels, strict=True), key=lambda item: item[1])
    ]
    for min_level in range(max(levels, default=0), 0, -1):  # rule L2 of UAX #9
        groups = [list(group) for _, group in groupby(runs, key=lambda item: item[0] >= min_level)]
        runs = [run for group in groups for run in (group[::-1] if group[0][0] >= min_level else group)]
    return [run for _, run in runs]


def compute_visual_indices(text: str) -> list[int]:
    """Return the index in `text` of each character of `convert_to_visual_order(text)`."""
    return [
        index
        for run in split_directional_runs(text)
        for cluster in (run.clusters[::-1] if run.is_right_to_left else run.clusters)
        for index in range(cluster.start, cluster.stop)
    ]


def convert_to_visual_order(text: str) -> str:
    if not has_right_to_left(text):
        return text
    return "".join(
        _reverse_text(text[run.span]) if run.is_right_to_left else text[run.span]
        for run in split_directional_runs(text)
    )


def convert_to_logical_order(visual_text: str) -> str:
    """Return a text whose visual order is `visual_text`, or a close one. Different texts can have one visual order."""
    text = convert_to_visual_order(visual_text)  # reordering is its own inverse for most lines
    if convert_to_visual_order(text) == visual_text:
        return text
    # The direction of separators in a number depends on the letter that precedes it in logical order, so resolve the
    # levels from right to left.
    alternative = _reverse_text(convert_to_visual_order(_reverse_text(visual_text)))
    return alternative if convert_to_visual_order(alternative) == visual_text else text


@cache
def _load_mirror_table() -> dict[int, str]:
    from bidi.mirror import MIRRORED

    return {ord(key): value for key, value in MIRRORED.items() if MIRRORED.get(value) == key}


def _reverse_text(text: str) -> str:
    return mirror_characters("".join(text[cluster] for cluster in reversed(_split_clusters(text))))


def _split_clusters(text: str) -> list[slice]:
    starts = [
        index
        for index, character in enumerate(text)
        if not index or not (character in _JOINERS or unicodedata.category(character)[0] == "M")
    ]
    return list(map(slice, starts, [*starts[1:], len(text)]))


def _resolve_levels(text: str, is_base_right_to_left: bool) -> list[int]:
    """Return each character's embedding level."""
    from bidi import get_display  # left-to-right text never loads the library

    encoded_characters = [character.encode(errors="replace") for character in text]
    # python-bidi exposes the levels, one per UTF-8 byte, only in its debug output.
    output = get_display(b"".join(encoded_characters).decode(), base_dir="LR"[is_base_right_to_left], debug=True)
    byte_levels = _LEVEL_PATTERN.findall(output.rpartition("levels: [")[2])
    return [int(byte_levels[end - 1]) for end in accumulate(map(len, encoded_characters))]
