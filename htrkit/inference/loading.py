"""Load one group of `transcribe`'s inputs: decode, segment and crop. This runs in prefetch threads."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from htrkit.core.array_types import Pixels
from htrkit.core.errors import InvalidInputError, SkippedItem
from htrkit.data.preview import load_preview_images
from htrkit.document.line_group import LineGroup
from htrkit.document.page import Page, TextLine
from htrkit.document.region_types import matches_region_type
from htrkit.inference.inputs import DatasetChunk, ImageChunk, InputGroup
from htrkit.layout.segmentation import segment_page
from htrkit.models.line_detector import LineDetector
from htrkit.readers.line_images import crop_page_lines, read_line_images, read_page_for_lines
from htrkit.readers.page_images import PageImage, read_page_pixels
from htrkit.readers.pages import PageFile, build_line_records, read_page
from htrkit.readers.records import LineRecord


@dataclass(frozen=True)
class GroupLoader:
    detector: LineDetector | None  # required for unsegmented pages
    loads_every_line: bool  # otherwise, only the images of the refreshable lines
    region_types: Sequence[str] = ()  # if not empty, the lines of other regions get no image
    drops_other_regions: bool = True
    encode_page_image: Callable[[Path, int, Pixels], bytes] | None = None
    _detector_lock: threading.Lock = field(default_factory=threading.Lock)  # the network uses every core by itself

    def load_group(self, group: InputGroup) -> LineGroup:
        source = group.source
        if isinstance(source, DatasetChunk):
            return self._load_dataset_chunk(source)
        if isinstance(source, ImageChunk):
            decoded, skipped = read_line_images(source.records)
            ids = [record.id for record in source.records]
            return LineGroup(list(map(TextLine, ids)), ids, _index_images(source.records, decoded), skipped)
        return self._load_page_file(source) if isinstance(source, PageFile) else self._load_scan(source, group.name)

    def _load_dataset_chunk(self, chunk: DatasetChunk) -> LineGroup:
        ids, texts = (chunk.dataset.read_strings(name, chunk.indices) for name in ("id", "text"))
        images = load_preview_images(chunk.dataset, chunk.indices)
        return LineGroup(
            [TextLine(line_id, text=text or None) for line_id, text in zip(ids, texts, strict=True)],
            ids,
            {index: image for index, image in enumerate(images) if self.loads_every_line or not texts[index]},
        )

    def _load_page_file(self, page_file: PageFile) -> LineGroup:
        page = read_page(page_file)
        try:
            return self._crop_page(page, read_page_for_lines(build_line_records(page)))
        except InvalidInputError as error:
            return replace(self._crop_page(page, None), skipped=[SkippedItem(str(page.image_path), str(error))])

    def _load_scan(self, page_image: PageImage, name: str) -> LineGroup:
        assert self.detector
        try:
            pixels = read_page_pixels(page_image)
        except InvalidInputError as error:
            page = Page(name, page_image.path, None, ())
            return LineGroup(skipped=[SkippedItem(page_image.description, str(error))], page=page)
        with self._detector_lock:
            page = segment_page(self.detector, pixels, name, page_image.path)
        group = self._crop_page(replace(page, frame_index=page_image.frame_index or 0), pixels)
        return group if page.lines else replace(group, skipped=[SkippedItem(page_image.description, "no text found")])

    def _crop_page(self, page: Page, pixels: Pixels | None) -> LineGroup:
        all_types = tuple(dict.fromkeys(region.type for region in page.regions if region.type))
        selected_regions = tuple(
            region for region in page.regions if not self.region_types or matches_region_type(region, self.region_types)
        )
        selected_page = replace(page, regions=selected_regions)
        selected_lines, page = set(selected_page.lines), selected_page if self.drops_other_regions else page
        records = build_line_records(page)
        group = LineGroup(page.lines, [record.id for record in records], page=page, region_types=all_types)
        if pixels is None:
            return group
        requested_records = [
            record
            for record, line in zip(records, page.lines, strict=True)
            if line in selected_lines and (self.loads_every_line or line.is_refreshable)
        ]
        decoded, skipped = crop_page_lines(pixels, requested_records)
        encode = self.encode_page_image
        return replace(
            group,
            images=_index_images(records, decoded),
            skipped=skipped,
            image_size=(pixels.shape[1], pixels.shape[0]),
            encoded_image=encode(page.image_path, page.frame_index or 0, pixels) if encode else b"",
        )


def _index_images(records: Sequence[LineRecord], decoded: Sequence[tuple[LineRecord, Pixels]]) -> dict[int, Pixels]:
    index_by_identity = {id(record): index for index, record in enumerate(records)}
    return {index_by_identity[id(record)]: image for record, image in decoded}
