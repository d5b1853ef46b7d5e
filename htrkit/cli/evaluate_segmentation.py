"""The part of `htrkit evaluate` that scores a segmentation."""

from pathlib import Path

import htrkit
from htrkit.cli.output import describe_skipped, format_command, print_result
from htrkit.core.formatting import format_count


def is_segmentation(source: Path) -> bool:
    """Return whether `source` is a line detector or ALTO or PAGE files, rather than a recognizer or a table."""
    from htrkit.storage.run_directory import RECORD_FILE, RunDirectory

    if (source / RECORD_FILE).exists():
        return RunDirectory(source).read_record().get("settings", {}).get("command") == "detector"
    if source.is_dir():
        return any(source.rglob("*.xml"))
    return str(source) == "detector" or source.suffix.lower() in (".xml", ".zip")


def print_segmentation_scores(source: Path, pages: Path, split: str | None, device: str, as_json: bool) -> None:
    result = htrkit.evaluate_segmentation(source, pages, split=split, device=device)
    score = result.results[0]
    text_lines = [
        f"{source}: F1 {score.f1:.1f}, precision {score.precision:.1f}, recall {score.recall:.1f} "
        f"on {format_count(score.pages, 'page')} ({score.split}) with {format_count(score.reference_lines, 'line')}",
        *["Pages with the most errors:"] * bool(result.worst),
        *(
            f"  {page.page}: {page.reference_lines - page.matched_lines} missed, "
            f"{page.detected_lines - page.matched_lines} spurious, of {page.reference_lines}"
            for page in result.worst
        ),
        *(f"{item.source}: {item.reason}" for item in result.missing),
        *describe_skipped(result.skipped),
    ]
    print_result(result, as_json, text_lines, format_command("train-detector", pages))
