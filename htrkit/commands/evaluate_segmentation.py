"""`htrkit evaluate` for segmentation: score a detector, or any tool's ALTO or PAGE files, against reference pages."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from htrkit.core.console import log_message, track_progress
from htrkit.core.errors import InvalidInputError, SkippedItem, UserError, make_no_usable_input_error, require_choice
from htrkit.core.filesystem import StrPath
from htrkit.core.formatting import format_count
from htrkit.document.geometry import Points, Size
from htrkit.evaluation.segmentation import PageScore, SegmentationEvaluation, SegmentationScore, SplitScore, sum_scores
from htrkit.formats import alto, page_xml
from htrkit.formats.xml_tree import find_line_elements, get_local_name, parse_xml
from htrkit.layout.scoring import score_baselines, score_detector
from htrkit.layout.segmentation import load_segmenter
from htrkit.readers.annotated_pages import AnnotatedPage, find_annotated_pages
from htrkit.readers.file_index import FileIndex, normalize_name
from htrkit.readers.records import ScanResult
from htrkit.runtime.context import create_execution_context
from htrkit.storage.run_directory import RECORD_FILE

_XML_FORMATS = {xml_format.ROOT_TAG: xml_format for xml_format in (alto, page_xml)}
_WORST_PAGE_COUNT = 10


def evaluate_segmentation(
    source: StrPath, pages: StrPath, *, split: str | None = None, images: StrPath | None = None, device: str = "auto"
) -> SegmentationEvaluation:
    """Score the lines of `source` against the ALTO or PAGE files in `pages`.

    `source` is "detector" for the built-in one, a detector's run, or ALTO or PAGE files named like those in `pages`.
    `split` defaults to test if `pages` has a splits.tsv with test pages, and to all otherwise.
    """
    require_choice("split", split or "all", ("test", "val", "train", "all"))
    path, scan = Path(source), ScanResult()
    references = find_annotated_pages([Path(pages)], Path(images) if images else None, scan)
    split = split or ("test" if any(reference.split == "test" for reference in references) else "all")
    selected = [reference for reference in references if split in ("all", reference.split)]
    if not selected:
        raise UserError(f"{pages}: has no page in the split {split}; list it in splits.tsv, or pass --split all")
    if path.exists() and path.suffix != ".safetensors" and not (path / RECORD_FILE).exists():
        scores, missing = _score_files(path, selected, references)
    else:
        detector = load_segmenter(source, create_execution_context(device, "fp32", "torch").device)
        log_message(f"Segmenting {format_count(len(selected), 'page')} of the split {split}")
        scores, missing = {}, []
        with track_progress("evaluate") as update_progress:
            for number, reference in enumerate(selected, 1):
                page_scores, unreadable = score_detector(detector, [reference])
                scores |= page_scores
                scan.skipped += unreadable
                update_progress(number / len(selected), "")
    skipped = scan.skipped
    if len(missing) == len(scores):
        raise make_no_usable_input_error(f"{source}: segments none of the {split} pages of {pages}", skipped + missing)
    worst = sorted(scores, key=lambda name: -scores[name].error_count)[:_WORST_PAGE_COUNT]
    return SegmentationEvaluation(
        path,
        [SplitScore(**asdict(sum_scores(list(scores.values()))), split=split, pages=len(scores))],
        [PageScore(**asdict(scores[name]), page=name) for name in worst if scores[name].error_count],
        missing,
        skipped,
    )


def _score_files(
    source: Path, selected: Sequence[AnnotatedPage], references: Sequence[AnnotatedPage]
) -> tuple[dict[str, SegmentationScore], list[SkippedItem]]:
    """Return the scores by page name, and the pages without a file, which are scored as empty."""
    paths_by_page = _pair_files(FileIndex(source).find_by_suffix(".xml"), selected, references)
    scores, missing = {}, []
    for reference in selected:
        name, baselines = reference.page.name, []
        try:
            if name not in paths_by_page:
                raise InvalidInputError(f"no {reference.page.image_path.stem}.xml")
            baselines = _read_baselines(paths_by_page[name], reference.page.size)
        except InvalidInputError as error:
            missing.append(SkippedItem(name, f"{error}; scored as empty"))
        scores[name] = score_baselines(reference, baselines)
    return scores, missing


def _pair_files(
    paths: Sequence[Path], selected: Sequence[AnnotatedPage], references: Sequence[AnnotatedPage]
) -> dict[str, Path]:
    """Give each file to the page with its stem; among several, to the one with the most matching directory names."""
    candidates: dict[str, list[tuple[str, Path]]] = {}
    for reference in references:
        for path in filter(None, (reference.page.source_path, reference.page.image_path)):
            candidates.setdefault(normalize_name(path.stem), []).append((reference.page.name, path))
    selected_names = {reference.page.name for reference in selected}
    paths_by_page: dict[str, Path] = {}
    for path in paths:
        ranks: dict[str, tuple[int, bool]] = {}
        for name, reference_path in candidates.get(normalize_name(path.stem), []):
            common_path_parts = set(path.resolve().parent.parts) & set(reference_path.resolve().parent.parts)
            ranks[name] = max(ranks.get(name, (0, False)), (len(common_path_parts), name in selected_names))
        names = [name for name, rank in ranks.items() if rank == max(ranks.values()) and name in selected_names]
        if len(names) > 1 or (names and names[0] in paths_by_page):
            raise UserError(f"{path}: several files or pages have this name; use the same subdirectories for both")
        paths_by_page.update(dict.fromkeys(names, path))
    return paths_by_page


def _read_baselines(path: Path, reference_size: Size | None) -> list[Points]:
    """Return the baselines of `path`, scaled to `reference_size`."""
    root = parse_xml(path)
    xml_format, page_element = _XML_FORMATS.get(get_local_name(root)), root.find(".//{*}Page")
    if xml_format is None or page_element is None:
        raise InvalidInputError(f"{path.name} is neither ALTO nor PAGE")
    size = xml_format.get_page_size(page_element)
    scale = np.divide(reference_size, size, dtype=np.float32) if size and reference_size else np.float32(1)
    baselines = [xml_format.get_baseline(element) * scale for element in find_line_elements(root)]
    if any(len(baseline) < 2 for baseline in baselines):
        raise InvalidInputError(f"{path.name} has lines without a baseline")
    return baselines
