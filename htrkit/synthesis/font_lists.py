"""Read the lists in `fonts/`: the starter font packages and the excluded families."""

import tomllib
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from pathlib import Path

# `fonts/` is inside the package in a wheel, and next to the package in a checkout.
_LISTS_DIRECTORY = next(path for path in (Path(__file__).parents[depth] / "fonts" for depth in (1, 2)) if path.is_dir())


def list_starter_font_files() -> list[Path]:
    rows = (_LISTS_DIRECTORY / "starter.txt").read_text(encoding="utf-8").splitlines()
    packages = [row.replace("-", "_") for row in rows if row and not row.startswith("#")]
    return [path for package in packages for path in sorted(Path(str(files(package))).rglob("*.ttf"))]


def find_exclusion_reason(family: str) -> str | None:
    """Return the reason of the first pattern in `excluded.toml` that matches `family`, or None."""
    return next((reason for pattern, reason in _load_exclusions().items() if fnmatchcase(family, pattern)), None)


@cache
def _load_exclusions() -> dict[str, str]:
    return tomllib.loads((_LISTS_DIRECTORY / "excluded.toml").read_text(encoding="utf-8"))
