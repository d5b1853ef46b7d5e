"""Turn the sources of `train` and `suggest` into datasets, importing exports and segmenting bare pages."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from htrkit.commands.import_lines import import_lines, open_or_import_datasets
from htrkit.commands.segment import segment
from htrkit.core.archives import get_file_signature
from htrkit.core.console import log_message
from htrkit.core.errors import SettingsMismatchError, UserError
from htrkit.core.filesystem import remove_path
from htrkit.core.formatting import format_count
from htrkit.core.paths import DATA_ROOT, make_file_name
from htrkit.data.dataset import Dataset
from htrkit.data.manifest import find_manifests
from htrkit.inference.inputs import find_inputs
from htrkit.models.detector_weights import read_detector
from htrkit.readers.benchmark_corpora import CorpusFiles, read_benchmark_corpus
from htrkit.readers.file_index import FileIndex
from htrkit.readers.page_images import PageImage
from htrkit.readers.records import ScanResult

_SEGMENTATION_CACHE = DATA_ROOT / ".segmented"


def open_sources(sources: list[Path], force: bool, checked: Sequence[str], device: str) -> list[Dataset]:
    """Return the datasets of `open_or_import_datasets`, then one without labels for each source that has bare pages."""
    line_sources, scanned_datasets = [], []
    for source in sources:
        scan_paths, has_lines = _find_scans(source)
        if has_lines:
            line_sources.append(source)
        try:
            scanned_datasets += [_import_scans(source, scan_paths, device)] if scan_paths else []
        except UserError as error:
            if not has_lines:
                raise
            log_message(f"Skipped the unsegmented pages of {source}: {error}")  # such as an export's blank cover
    if scanned_datasets and not line_sources:
        return scanned_datasets
    return open_or_import_datasets(line_sources, force, checked) + scanned_datasets


def _find_scans(source: Path) -> tuple[list[Path], bool]:
    """Return the files of unsegmented pages in `source`, and whether it also has segmented pages or line images."""
    if not source.exists() or find_manifests(source):
        return [], True
    inputs = find_inputs([source], None, "", set(), ScanResult())
    scans = [page.source for page in inputs.pages if isinstance(page.source, PageImage)]
    has_line_images = inputs.standalone_line_count > 0
    # Pages beside line images, or in a benchmark corpus, are the pages of those lines, held-out ones included.
    if not scans or has_line_images or read_benchmark_corpus(CorpusFiles(index := FileIndex(source), index, "utf-8")):
        return [], True
    return list(dict.fromkeys(scan.path for scan in scans)), len(scans) < len(inputs.pages)


def _import_scans(source: Path, scan_paths: list[Path], device: str) -> Dataset:
    """The segmentation is cached under a key of the files and the detector, so a later round reuses or replaces it."""
    name = make_file_name(source.resolve().stem, "scans")
    signatures = [(str(path), get_file_signature(path)) for path in scan_paths]
    cache_key = hashlib.sha256(repr((signatures, read_detector(None).fingerprint)).encode()).hexdigest()[:16]
    xml_directory = _SEGMENTATION_CACHE / name / cache_key
    for stale_directory in set(xml_directory.parent.glob("*")) - {xml_directory}:
        remove_path(stale_directory)
    for item in segment(scan_paths, device=device, output=xml_directory).skipped:
        log_message(f"  Skipped {item.source}: {item.reason}")
    try:
        summary = import_lines(xml_directory, images=source, output=DATA_ROOT / name)
    except SettingsMismatchError:
        if Dataset(DATA_ROOT / name).has_text.any():  # not a dataset that this function wrote
            raise
        summary = import_lines(xml_directory, images=source, output=DATA_ROOT / name, force=True)
    log_message(f"Imported {format_count(summary.lines, 'detected line')} into {summary.path}")
    return Dataset(summary.path)
