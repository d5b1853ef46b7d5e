"""The lineage of a run: the resolved settings of every run that its weights descend from, oldest first.

Two runs are seeds of one experiment if their lineages differ only in `seed`. Directory names play no part.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from htrkit.core.errors import UserError
from htrkit.storage.run_directory import MILESTONES_DIRECTORY, RECORD_FILE, WEIGHTS_FILE, RunDirectory

ANCESTORS_KEY = "ancestors"  # in the `about` section of run.json
WEIGHTS_STAGE = "weights"  # initial weights that no readable run produced

_CHECKSUM_PATTERN = re.compile("[0-9a-f]{8}")
_MAX_TRACED_DEPTH = 20

Stage = dict[str, Any]  # "stage" names it; the other keys are settings


def read_lineage(directory: Path, record: Mapping[str, Any], depth: int = 0) -> list[Stage]:
    """Return the stages of the run in `directory`, itself included. `record` is its run.json."""
    settings, about = record["settings"], record["about"]
    ancestors = about.get(ANCESTORS_KEY)
    if ancestors is None:  # the run predates that key
        ancestors = trace_ancestors(directory, settings, record["inputs"], about, depth)
    stage = {key: value for key, value in settings.items() if key not in ("command", _get_source_key(settings))}
    stage["stage"] = about["encoder"].get("stage", "vlm") if settings["command"] == "vlm" else settings["command"]
    stage["datasets"] = about.get("dataset") or about.get("datasets")
    return [*ancestors, stage]


def trace_ancestors(
    directory: Path, settings: Mapping[str, Any], inputs: Mapping[str, Any], about: Mapping[str, Any], depth: int = 0
) -> list[Stage]:
    """Read the lineages of the runs in `inputs` that still hold the weights that `settings` names by fingerprint."""
    source_key = _get_source_key(settings)
    if not settings.get(source_key):
        return []
    lineages = {}
    for path in map(Path, inputs.get(source_key, []) if depth < _MAX_TRACED_DEPTH else []):
        for candidate in (directory.parent / path.name, path):  # the runs may have been moved together
            with suppress(OSError, SafetensorError, UserError, ValueError, KeyError, TypeError):
                lineages.update(_read_source_lineage(candidate, depth + 1))
    origin, stages = about.get("encoder", {}), []
    for index, fingerprint in enumerate(settings[source_key].split("+")):
        if fingerprint in lineages:
            stages += lineages[fingerprint]
        elif index == 0 and "settings" in origin and "labels" not in origin:  # a model that htrkit did not train
            stages.append({**origin["settings"], "stage": WEIGHTS_STAGE})
        else:
            is_checksum = index == 0 and _CHECKSUM_PATTERN.fullmatch(fingerprint)
            name = f"{origin.get('name', '')}#{fingerprint}" if is_checksum else fingerprint
            stages.append({"stage": WEIGHTS_STAGE, "weights": name})
    return stages


def _get_source_key(settings: Mapping[str, Any]) -> str:
    """The key of the initial weights, in both `settings` and `inputs`. A pretraining's "encoder" is an architecture."""
    return "init" if settings["command"] == "pretrain" else "encoder"


def _read_source_lineage(path: Path, depth: int) -> dict[str, list[Stage]]:
    """Map the fingerprint of a run directory or weights file to its lineage. Empty if the file is not in a run."""
    weights_path = path / WEIGHTS_FILE if path.is_dir() else path
    is_milestone = weights_path.parent.name == MILESTONES_DIRECTORY
    run = RunDirectory(weights_path.parents[is_milestone])
    if not ((is_milestone or weights_path.name == WEIGHTS_FILE) and (run.path / RECORD_FILE).exists()):
        return {}
    with safe_open(weights_path, "numpy") as file:
        metadata = json.loads(file.metadata()["htrkit"])
    lineage = read_lineage(run.path, run.read_record(), depth)
    if is_milestone or not (run.read_result_json() or {}).get("finished"):
        lineage[-1]["step"] = metadata["origin"]["steps"]
    return {f"{metadata['crc32']:08x}": lineage}
