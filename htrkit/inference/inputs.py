"""Find the inputs of `transcribe`: datasets, segmented pages, unsegmented pages and line images."""

from dataclasses import dataclass, field
from os.path import commonpath
from pathlib import Path

import numpy as np

from htrkit.core.array_types import Indices
from htrkit.core.errors import InvalidInputError
from htrkit.data.dataset import Dataset, split_into_chunks
from htrkit.data.manifest import find_manifests
from htrkit.formats.xml_tree import find_line_elements, parse_xml
from htrkit.imaging.decoding import is_page_shaped
from htrkit.readers.discovery import NO_SEGMENTATION_REASON, find_standalone_images
from htrkit.readers.file_index import FileIndex, normalize_name
from htrkit.readers.naming import make_unique_names
from htrkit.readers.page_images import PAGE_SUFFIXES, PageImage, find_page_images
from htrkit.readers.pages import PageFile, find_page_files
from htrkit.readers.records import LineRecord, ScanResult
from htrkit.readers.tables import has_image_names

_LINES_PER_GROUP = 256
_NOT_SEGMENTED_REASON = f"{NO_SEGMENTATION_REASON}; pass it as an argument to transcribe it anyway"
_INPUT_SUFFIXES = (*PAGE_SUFFIXES, ".xml")


@dataclass(frozen=True)
class DatasetChunk:
    dataset: Dataset
    indices: Indices


@dataclass(frozen=True)
class ImageChunk:
    records: list[LineRecord]


@dataclass(frozen=True)
class InputGroup:
    """Describes a `LineGroup` without loading it."""

    source: DatasetChunk | ImageChunk | PageFile | PageImage
    name: str  # unique among the groups of one call
    paths: tuple[Path, ...]  # the files that its content depends on; the last is a page's image
    image_path: Path | None = None  # this field and those below are set only for a page
    frame_index: int = 0
    output_stem: Path = Path()  # the relative path of its output file, without a suffix


@dataclass
class TranscriptionInputs:
    pages: list[InputGroup] = field(default_factory=list)
    line_chunks: list[InputGroup] = field(default_factory=list)
    standalone_line_count: int = 0
    input_paths: set[Path] = field(default_factory=set)  # resolved paths that must not be overwritten

    @property
    def has_unsegmented_pages(self) -> bool:
        return any(isinstance(page.source, PageImage) for page in self.pages)

    @property
    def frame_paths(self) -> set[Path]:
        """The unsegmented PDFs and multi-page TIFFs."""
        sources = (page.source for page in self.pages)
        return {source.path for source in sources if isinstance(source, PageImage) and source.frame_index is not None}


def find_inputs(
    sources: list[Path],
    image_index: FileIndex | None,
    preferred_format: str,
    earlier_outputs: set[Path],
    scan: ScanResult,
) -> TranscriptionInputs:
    """Add the unusable files to `scan.skipped`. `earlier_outputs` are resolved paths that this call may update."""
    inputs = TranscriptionInputs()
    dataset_paths = [source for source in sources if source.is_dir() and find_manifests(source)]
    for dataset in map(Dataset, dataset_paths):
        manifests = tuple(find_manifests(dataset.path))
        inputs.line_chunks += [
            InputGroup(DatasetChunk(dataset, chunk), f"{dataset.path}:{chunk[0]}", manifests)
            for chunk in split_into_chunks(np.arange(len(dataset)), _LINES_PER_GROUP)
        ]
        inputs.standalone_line_count += len(dataset)
        inputs.input_paths |= {path.resolve() for path in (*dataset.shards, *manifests)}
    if file_sources := [source for source in sources if source not in dataset_paths]:
        file_index = FileIndex(*file_sources)
        if earlier_outputs:
            other_files = [path for path in file_index.files if path.resolve() not in earlier_outputs]
            if any(path.suffix.lower() in _INPUT_SUFFIXES for path in other_files):
                file_index.files = other_files
        _add_files(inputs, file_index, set(file_sources), image_index, preferred_format, scan)
    return inputs


def has_inputs(source: Path) -> bool:
    """Return whether `source` is a dataset, or is or contains an image, a PDF or an XML file."""
    return bool((source.is_dir() and find_manifests(source)) or FileIndex(source).find_by_suffix(*_INPUT_SUFFIXES))


def _add_files(
    inputs: TranscriptionInputs,
    file_index: FileIndex,
    arguments: set[Path],
    image_index: FileIndex | None,
    preferred_format: str,
    scan: ScanResult,
) -> None:
    page_files, has_segmentation = find_page_files(file_index, image_index, scan, preferred_format)
    pdf_paths = file_index.find_by_suffix(".pdf")
    other_paths = [*find_standalone_images(file_index, page_files), *pdf_paths]
    if has_segmentation:
        exports = [path for path in arguments if any(file.path.is_relative_to(path) for file in page_files)]
        arguments = arguments | {path for path in pdf_paths if not any(map(path.is_relative_to, exports))}
        other_paths = _select_unsegmented_pages(other_paths, page_files, arguments, scan)
    other_paths = _exclude_pages_with_unusable_xml(other_paths, file_index, page_files, arguments, scan)
    shapes = {path: _is_page(path) for path in other_paths}
    has_line_images = False in shapes.values()  # an unreadable image is taken to be like the others
    scan_paths = {path for path, is_page in shapes.items() if is_page or (is_page is None and not has_line_images)}
    page_images = find_page_images([path for path in file_index.files if path in scan_paths], scan)
    inputs.pages = _describe_pages(page_files, page_images, file_index)

    line_paths = [path for path in other_paths if path not in scan_paths]
    records = [
        LineRecord(name, path, None, path.name)
        for path, name in zip(line_paths, make_unique_names(line_paths), strict=True)
    ]
    for start in range(0, len(records), _LINES_PER_GROUP):
        chunk = slice(start, start + _LINES_PER_GROUP)
        name = "\t".join(record.id for record in records[chunk])
        inputs.line_chunks.append(InputGroup(ImageChunk(records[chunk]), name, tuple(line_paths[chunk])))
    inputs.standalone_line_count += len(records)

    label_paths = file_index.find_by_suffix(".xml", ".gt.txt")
    label_paths += filter(has_image_names, file_index.find_by_suffix(".tsv", ".csv"))
    image_paths = [*file_index.images, *pdf_paths, *(page_file.image_path for page_file in page_files)]
    inputs.input_paths |= {path.resolve() for path in (*image_paths, *label_paths)}


def _is_page(path: Path) -> bool | None:
    """Return None if the image is unreadable."""
    try:
        return path.suffix.lower() == ".pdf" or is_page_shaped(path)
    except InvalidInputError:
        return None


def _select_unsegmented_pages(
    paths: list[Path], page_files: list[PageFile], arguments: set[Path], scan: ScanResult
) -> list[Path]:
    """Select among the images and PDFs of an export. Unless it is named, a PDF or a namesake is a copy of its pages."""
    stems = {normalize_name(page_file.image_path.stem) for page_file in page_files}
    selected = []
    for path in paths:
        is_new_page = path.suffix.lower() != ".pdf" and normalize_name(path.stem) not in stems and _is_page(path)
        if is_new_page or path in arguments:
            selected.append(path)
        else:
            scan.add_skipped(path, _NOT_SEGMENTED_REASON)
    return selected


def _exclude_pages_with_unusable_xml(
    paths: list[Path], file_index: FileIndex, page_files: list[PageFile], arguments: set[Path], scan: ScanResult
) -> list[Path]:
    """A new segmentation must not stand in for an XML file that may hold transcriptions."""
    unused_paths = set(file_index.find_by_suffix(".xml")) - {page_file.path for page_file in page_files}
    stems = {normalize_name(path.stem) for path in unused_paths if _may_have_lines(path)}
    excluded = dict.fromkeys(path for path in paths if normalize_name(path.stem) in stems and path not in arguments)
    for path in excluded:
        scan.add_skipped(path, _NOT_SEGMENTED_REASON)
    return [path for path in paths if path not in excluded]


def _may_have_lines(xml_path: Path) -> bool:
    try:
        return bool(find_line_elements(parse_xml(xml_path)))
    except InvalidInputError:
        return True


def _describe_pages(
    page_files: list[PageFile], page_images: list[PageImage], file_index: FileIndex
) -> list[InputGroup]:
    """Return the pages in the order of their files. If any XML names collide, their directories are mirrored."""
    real_paths = [page_file.path.resolve() for page_file in page_files]
    has_name_collision = len({normalize_name(path.stem) for path in real_paths}) < len(real_paths)
    common_directory = Path(commonpath([path.parent for path in real_paths])) if has_name_collision else None
    pages = [
        InputGroup(
            file,
            file.name,
            (file.path, file.image_path),
            file.image_path,
            file.frame_index or 0,
            output_stem=(path.relative_to(common_directory) if common_directory else Path(path.name)).with_suffix(""),
        )
        for file, path in zip(page_files, real_paths, strict=True)
    ]
    used_names = {normalize_name(str(name)) for page in pages for name in (page.name, page.output_stem)}
    for image in page_images:
        name, stem = image.name, str(image.directory / image.stem)
        while used_names & {normalize_name(name), normalize_name(stem)}:
            name, stem = f"{name}_scan", f"{stem}_scan"
        pages.append(InputGroup(image, name, (image.path,), image.path, image.frame_index or 0, Path(stem)))
    if not (page_files and page_images):
        return pages
    positions = {path: position for position, path in enumerate(file_index.files)}
    return sorted(pages, key=lambda page: positions.get(page.image_path or Path(), positions[page.paths[0]]))
