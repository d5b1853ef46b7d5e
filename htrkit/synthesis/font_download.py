"""Download the handwriting families of a Google Fonts repository with a sparse, partial git clone."""

import filecmp
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from htrkit.core.console import log_message
from htrkit.core.errors import SkippedItem, UserError
from htrkit.core.filesystem import create_staging_directory, move_output, remove_path
from htrkit.core.output_ledger import OutputState, get_output_state, record_output, require_replaceable
from htrkit.synthesis.font_lists import find_exclusion_reason
from htrkit.synthesis.fonts import FONT_SUFFIXES

_HANDWRITING_CATEGORY = re.compile(rb'^category: *"HANDWRITING"', re.M)
_FAMILY_NAME = re.compile(rb'^name: *"(.*)"', re.M)
_LICENSE_FILE_NAME = re.compile(r"(OFL|UFL|LICEN[CS]E)(\.\w+)?", re.I)
# Symbolic links are checked out as regular files, and a stalled download times out after 60 seconds.
_GIT_COMMAND = ["git", "-c", "core.symlinks=false", "-c", "http.lowSpeedLimit=1000", "-c", "http.lowSpeedTime=60"]


def download_families(source: str, output_directory: Path, force: bool) -> tuple[list[str], list[SkippedItem]]:
    """Install each family atomically in a subdirectory. `force` updates the unchanged files of existing ones."""
    if not shutil.which("git"):
        raise UserError("git is required to fetch fonts and was not found on PATH; install it")
    url = Path(source).resolve().as_uri() if Path(source).is_dir() else source
    with create_staging_directory(output_directory) as staging_directory:
        clone_directory = staging_directory / "clone"
        log_message(f"Reading the list of families at {source}")
        _run_git(source, ["clone", "--depth=1", "--filter=blob:none", "--no-checkout", "--", url, str(clone_directory)])
        _check_out_patterns(source, clone_directory, ["/*/*/METADATA.pb"])
        families, skipped = _find_handwriting_families(clone_directory)
        if not families:
            raise UserError(f"{source}: contains no usable handwriting family; expected a clone of google/fonts")
        pending_directories = [path for path in families if force or not (output_directory / path.name).exists()]
        log_message(f"Fetching {len(pending_directories):,} of {len(families):,} handwriting families")
        patterns = (f"/{path.relative_to(clone_directory).as_posix()}/*" for path in pending_directories)
        _check_out_patterns(source, clone_directory, patterns)
        for family_directory in pending_directories:
            if failure_reason := _install_family(family_directory, output_directory / family_directory.name):
                skipped.append(SkippedItem(families.pop(family_directory), failure_reason))
    return list(families.values()), skipped


def _find_handwriting_families(clone_directory: Path) -> tuple[dict[Path, str], list[SkippedItem]]:
    """Return the family name of each handwriting directory, and the excluded families."""
    families, skipped = {}, []
    for path in sorted(clone_directory.glob("*/*/METADATA.pb")):
        metadata = path.read_bytes()
        if _HANDWRITING_CATEGORY.search(metadata):
            name = match[1].decode(errors="replace") if (match := _FAMILY_NAME.search(metadata)) else path.parent.name
            if reason := find_exclusion_reason(name):
                skipped.append(SkippedItem(name, reason))
            else:
                families[path.parent] = name
    return families, skipped


def _install_family(family_directory: Path, target_directory: Path) -> str | None:
    """Move a family's font and license files to `target_directory`. Return the failure reason, or None."""
    paths = list(family_directory.glob("*"))
    font_paths = [path for path in paths if path.suffix.lower() in FONT_SUFFIXES]
    license_paths = [path for path in paths if _LICENSE_FILE_NAME.fullmatch(path.name)]
    if not (font_paths and license_paths):
        return "has no license file" if font_paths else "has no font file"
    new_paths = {target_directory / path.name: path for path in [*font_paths, *license_paths]}
    if not target_directory.exists():
        for path in set(paths) - set(new_paths.values()):
            remove_path(path)
        for path in new_paths.values():
            record_output(path)
        family_directory.rename(target_directory)
        return None
    try:
        require_replaceable(new_paths, True, lambda path: filecmp.cmp(path, new_paths[path], shallow=False))
    except UserError as error:
        return str(error)
    for target_path, path in new_paths.items():
        move_output(path, target_path)
    for path in set(target_directory.iterdir()) - new_paths.keys():
        if get_output_state(path) is OutputState.UNCHANGED:  # no longer part of the family
            remove_path(path)
    return None


def _check_out_patterns(source: str, clone_directory: Path, patterns: Iterable[str]) -> None:
    _run_git(
        source, ["-C", str(clone_directory), "sparse-checkout", "set", "--no-cone", "--stdin"], "\n".join(patterns)
    )
    _run_git(source, ["-C", str(clone_directory), "checkout"])


def _run_git(source: str, arguments: list[str], stdin_text: str = "") -> None:
    environment = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
    result = subprocess.run(
        [*_GIT_COMMAND, *arguments], input=stdin_text.encode(), capture_output=True, env=environment
    )
    if result.returncode:
        stderr_lines = result.stderr.decode(errors="replace").strip().splitlines()
        cause = next((line for line in stderr_lines if line.startswith(("fatal", "error"))), " ".join(stderr_lines))
        raise UserError(f"{source}: git could not fetch it ({cause}); check the URL and the network connection")
