"""Score a detector on annotated pages."""

from collections.abc import Iterable, Sequence

from htrkit.core.errors import InvalidInputError, SkippedItem
from htrkit.document.geometry import Points
from htrkit.evaluation.segmentation import SegmentationScore, compute_score, match_baselines
from htrkit.layout.line_detection import detect_lines
from htrkit.models.line_detector import LineDetector
from htrkit.readers.annotated_pages import AnnotatedPage, read_annotated_image


def score_baselines(reference: AnnotatedPage, baselines: Sequence[Points]) -> SegmentationScore:
    """`baselines` are in the coordinates of `reference`. The tolerance is half its median line height."""
    references = [line.baseline for line in reference.lines]
    matches = match_baselines(references, baselines, reference.line_height / 2)
    return compute_score(len(references), len(baselines), len(matches))


def score_detector(
    detector: LineDetector, references: Iterable[AnnotatedPage]
) -> tuple[dict[str, SegmentationScore], list[SkippedItem]]:
    """Return the scores by page name, and the pages whose image cannot be read."""
    scores, skipped = {}, []
    for reference in references:
        try:
            image, scale = read_annotated_image(reference)
        except InvalidInputError as error:
            skipped.append(SkippedItem(str(reference.page.image_path), str(error)))
            continue
        baselines = [line.baseline / scale for line in detect_lines(detector, image).lines]
        scores[reference.page.name] = score_baselines(reference, baselines)
    return scores, skipped
