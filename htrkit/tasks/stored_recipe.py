"""Runs of the paper recipe keep the charset and the rates that the recipe had when they were created."""

from pathlib import Path

from htrkit.core.migrations import predates_commonest_charset
from htrkit.settings import Overrides, Settings, apply_overrides
from htrkit.storage.run_directory import RECORD_FILE, RunDirectory
from htrkit.tasks.options import TrainingOptions


def apply_recipe_revision(
    settings: Settings, directory: Path, options: TrainingOptions, new_run_overrides: Overrides | None = None
) -> Settings:
    """Return `settings` with `new_run_overrides`, or those of an older run in `directory`. `--set` overrides both."""
    is_resumed = not options.force and (directory / RECORD_FILE).exists()
    is_older_run = is_resumed and predates_commonest_charset(RunDirectory(directory).read_record().get("settings", {}))
    overrides = {"commonest": False} if is_older_run else new_run_overrides
    return apply_overrides(settings, overrides, *options.read_overrides()) if overrides else settings
