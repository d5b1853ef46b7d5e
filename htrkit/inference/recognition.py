"""The recognition stage of the page pipeline."""

from dataclasses import replace

import numpy as np

from htrkit.document.geometry import Size, create_empty_points
from htrkit.document.line_group import LineGroup
from htrkit.document.page import TextLine, Word
from htrkit.document.word_boxes import compute_word_boxes
from htrkit.inference.alignment import Alignment, align_text, find_word_slices, read_aligned_lines
from htrkit.inference.model import Model


def recognize_group(model: Model, group: LineGroup, *, overwrite: bool, with_words: bool) -> LineGroup:
    """Set `text` and `confidence` on each line that has an image, and is refreshable unless `overwrite` is set.

    `with_words` also locates the words of every line that has an image, whether its text is predicted or preserved.
    """
    lines = list(group.lines)
    images = group.images.values()
    outputs = read_aligned_lines(model, images) if with_words else ((item, None) for item in model.read(images))
    for index, (prediction, alignment) in zip(group.images, outputs, strict=True):
        if overwrite or lines[index].is_refreshable:
            lines[index] = replace(lines[index], text=prediction.text, confidence=prediction.confidence)
        if with_words and lines[index].text:
            lines[index] = replace(lines[index], words=_locate_words(lines[index], alignment, group.page_size))
    return group.replace_lines(lines)


def _locate_words(line: TextLine, alignment: Alignment | None, page_size: Size | None) -> tuple[Word, ...]:
    text = line.text or ""
    spans, confidences = align_text(text, alignment)
    slices = find_word_slices(text)
    word_spans = np.array([[spans[word].min(), spans[word].max()] for word in slices], np.float32)
    boxes = compute_word_boxes(line, word_spans, page_size) if page_size else [create_empty_points()] * len(slices)
    has_confidences = alignment is not None and line.confidence is not None
    return tuple(
        Word(text[word], box, tuple(confidences[word].tolist()) if has_confidences else ())
        for word, box in zip(slices, boxes, strict=True)
    )
