"""The settings of `htrkit pca`, by recipe."""

from dataclasses import dataclass, replace

from htrkit.data.line_transform import CANVAS_WIDTH
from htrkit.imaging.constants import HEIGHT, STRIP_PIXELS
from htrkit.settings import Overrides, apply_overrides, setting
from htrkit.tasks.probing import DEFAULT_PROBE_SETTINGS, PAPER_PROBE_SETTINGS, ProbeSettings

DEFAULT_VARIANCE_FRACTIONS = (0.05, 0.10, 0.20, 0.30, 0.50, 0.70, 0.90)
PIXELS_PER_SAMPLE = {"line": HEIGHT * CANVAS_WIDTH, "strip": STRIP_PIXELS}  # by value of --basis


@dataclass(frozen=True)
class PcaSettings:
    """The field defaults are the paper's recipe."""

    probe: ProbeSettings = PAPER_PROBE_SETTINGS
    halves: bool = False  # fit the basis and train the probes on disjoint halves of the training lines
    contrast: bool = False  # normalize the contrast of each line
    padding: bool = True  # the probe input includes the canvas padding
    straighten: bool = False  # normalize the size, baseline and slant of each line
    most_lines: int = setting(20_000, 3, 40_000)  # maximum line count, separately for the basis and for the probes
    doublings: int = setting(0, 0, 8)  # maximum number of times that the probe steps are doubled to reach `aim`
    aim: float = setting(30.0, 0, 100)  # target validation CER (%) of the probe on unmodified lines


_DEFAULT_RECIPE_SETTINGS = PcaSettings(
    replace(DEFAULT_PROBE_SETTINGS, epochs=1, checks=4), halves=True, contrast=True, padding=False, doublings=2
)


def resolve_pca_settings(recipe: str, *overrides: Overrides) -> PcaSettings:
    return apply_overrides(PcaSettings() if recipe == "paper" else _DEFAULT_RECIPE_SETTINGS, *overrides)
