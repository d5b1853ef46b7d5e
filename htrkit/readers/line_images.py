"""Decode the images of line records in batches, so that only a few pages are in memory at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice

from htrkit.core.array_types import Pixels
from htrkit.core.errors import InvalidInputError, SkippedItem
from htrkit.core.formatting import format_count
from htrkit.document.cropping import crop_line
from htrkit.imaging.decoding import is_light_on_dark, read_line_image, read_page_image
from htrkit.readers.records import LineRecord

DecodedLines = tuple[list[tuple[LineRecord, Pixels]], list[SkippedItem]]

_LINE_IMAGES_PER_BATCH = 64


def batch_records(records: Iterable[LineRecord]) -> Iterator[list[LineRecord]]:
    """Group consecutive records into batches: all lines of one page, or a bounded number of line images."""
    for page_key, group in groupby(records, lambda record: record.geometry and (record.image_path, record.frame_index)):
        while batch := list(islice(group, None if page_key else _LINE_IMAGES_PER_BATCH)):
            yield batch


def read_line_images(records: Sequence[LineRecord]) -> DecodedLines:
    """Decode one batch from `batch_records`. An invalid line is skipped without affecting the others."""
    if not (records and records[0].geometry):
        return _decode_each(records, lambda record: read_line_image(record.image_path, record.image_bytes))
    try:
        page_image = read_page_for_lines(records)
    except InvalidInputError as error:
        return [], [SkippedItem(str(records[0].image_path), f"{error} ({format_count(len(records), 'line')})")]
    return crop_page_lines(page_image, records)


def read_page_for_lines(records: Sequence[LineRecord]) -> Pixels:
    """Decode the page of `records`, which all have a geometry."""
    first, geometries = records[0], [record.geometry for record in records if record.geometry]
    polygons = [geometry.polygon for geometry in geometries]
    return read_page_image(first.image_path, geometries[0].page_size, first.frame_index or 0, polygons)


def crop_page_lines(page_image: Pixels, records: Sequence[LineRecord]) -> DecodedLines:
    def crop_record(record: LineRecord) -> Pixels:
        assert record.geometry
        return crop_line(page_image, record.geometry)

    lines, skipped = _decode_each(records, crop_record)
    # Polarity is decided by majority per page, because a single stained line can be misclassified as inverted.
    if 2 * sum(is_light_on_dark(image) for _, image in lines) > len(lines):
        lines = [(record, ~image) for record, image in lines]
    return lines, skipped


def _decode_each(records: Sequence[LineRecord], decode: Callable[[LineRecord], Pixels]) -> DecodedLines:
    lines, skipped = [], []
    for record in records:
        try:
            lines.append((record, decode(record)))
        except InvalidInputError as error:
            skipped.append(SkippedItem(record.description, str(error)))
    return lines, skipped
