"""Load and validate fonts, and compute sampling weights that are uniform over families."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from htrkit.core.concurrency import map_in_processes
from htrkit.core.console import track_progress
from htrkit.core.errors import SkippedItem
from htrkit.core.paths import find_files
from htrkit.synthesis.font_lists import find_exclusion_reason, list_starter_font_files
from htrkit.synthesis.font_validation import Font, load_cached_validation, validate_font

DOWNLOAD_DIRECTORY = Path("fonts/google")
FONT_SUFFIXES = (".ttf", ".otf", ".ttc", ".woff", ".woff2")

_MIN_FONTS_PER_WORKER = 40  # amortizes process startup
_MIN_SUPERFAMILY_SIZE = 5  # this many families with the same first word are treated as variants of one design


def find_font_files(paths: Sequence[Path]) -> list[Path]:
    """Return the font files under `paths`, or the starter and downloaded fonts if `paths` is empty."""
    if not paths:
        has_downloads = any(DOWNLOAD_DIRECTORY.glob("*/*.ttf"))
        return list_starter_font_files() + (find_font_files([DOWNLOAD_DIRECTORY]) if has_downloads else [])
    return list(dict.fromkeys(path for root in paths for path in find_files(root, FONT_SUFFIXES, "fonts")))


def load_fonts(paths: Sequence[Path], worker_count: int) -> tuple[list[Font], list[SkippedItem]]:
    """Return the usable fonts, in an order independent of their directories, and the skipped files."""
    cached_results = {path: load_cached_validation(path) for path in find_font_files(paths)}
    results = [result for result in cached_results.values() if result]
    uncached_paths = [path for path, result in cached_results.items() if not result]
    worker_count = min(worker_count, len(uncached_paths) // _MIN_FONTS_PER_WORKER)
    with track_progress("Validating fonts") as update_progress:
        for completed_count, result in enumerate(map_in_processes(validate_font, uncached_paths, worker_count), 1):
            results.append(result)
            update_progress(completed_count / len(uncached_paths), f"{completed_count:,} of {len(uncached_paths):,}")
    fonts, skipped = [], []
    for result in results:
        if isinstance(result, SkippedItem):
            skipped.append(result)
        elif reason := find_exclusion_reason(result.family):
            skipped.append(SkippedItem(str(result.path), reason))
        else:
            fonts.append(result)
    fonts.sort(key=lambda font: (font.family, font.digest, font.path.name))
    return fonts, sorted(skipped, key=lambda item: item.source)


def compute_family_weights(fonts: Sequence[Font]) -> list[float]:
    """Return one weight per font. The weights of a family, or of a superfamily such as Playwrite, sum to 1."""
    first_words = {font.family: font.family.partition(" ")[0] for font in fonts}
    family_counts = Counter(first_words.values())
    superfamilies = {
        family: word for family, word in first_words.items() if family_counts[word] >= _MIN_SUPERFAMILY_SIZE
    }
    groups = [superfamilies.get(font.family, font.family) for font in fonts]
    file_counts = Counter(groups)
    return [1 / file_counts[group] for group in groups]
