"""The JSON manifest that lists a dataset's shards and the settings that produced them.

Each part of a corpus has a manifest with a distinct name, so parts can be merged by copying them into one directory.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from htrkit.core.errors import SkippedItem, UserError
from htrkit.core.filesystem import list_visible_entries, remove_outputs
from htrkit.core.output_ledger import require_replaceable
from htrkit.core.serialization import read_json, require_same_settings, write_json
from htrkit.data.shard import FORMAT_VERSION, open_shard


@dataclass(frozen=True)
class Manifest:
    settings: Mapping[str, Any]  # everything that determines the lines; identical in every part
    shards: Sequence[str]  # file names, which sort in line order and are unique across parts
    skipped: Sequence[SkippedItem] = ()
    part: tuple[int, int] = (1, 1)  # 1-based index, part count
    source_key: str | None = None  # a digest of the arguments of `import`
    has_hash_splits: bool | None = None  # whether every line's split came from the hash of its page

    def write(self, directory: Path) -> None:
        name = "manifest.json" if self.part[1] == 1 else "manifest-{}-of-{}.json".format(*self.part)
        values = {key: value for key, value in asdict(self).items() if value is not None}
        write_json(directory / name, {"format": FORMAT_VERSION, **values})


_MANIFEST_ADAPTER = TypeAdapter(Manifest)


def read_manifest(path: Path) -> Manifest:
    stored = read_json(path, FORMAT_VERSION)
    try:
        # A missing key becomes None and fails validation: the dataclass defaults are for writers only.
        return _MANIFEST_ADAPTER.validate_python({field.name: stored.get(field.name) for field in fields(Manifest)})
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}"
        raise UserError(f"{path}: corrupt manifest ({cause}); restore it from a backup, or recreate it") from error


def list_manifests(directory: Path) -> list[Path]:
    return sorted([*directory.glob("manifest.json"), *directory.glob("manifest-*-of-*.json")])


def find_manifests(directory: Path) -> list[Path]:
    """Find a dataset's manifests in `directory` itself, or else in one subdirectory per part."""
    paths = [path for path in list_manifests(directory) if not _is_foreign_manifest(path)]
    return paths or sorted(directory.glob("*/manifest-*-of-*.json"))


def _is_foreign_manifest(path: Path) -> bool:
    """Return whether `path` is another program's file, such as a IIIF manifest, rather than a corrupt one of ours."""
    if any(path.parent.glob("shard-*.h5")):
        return False
    try:
        return not {"format", "shards"} <= read_json(path).keys()
    except (UserError, OSError):
        return True


def validate_output_directory(directory: Path, settings: Mapping[str, Any], force: bool, parts: int = 1) -> None:
    """Raise if `directory` contains files but no dataset or, unless `force`, a dataset with different `settings`."""
    manifest_paths = list_manifests(directory)
    if not manifest_paths and list_visible_entries(directory):
        raise UserError(f"{directory}: contains files that are not a dataset; specify another directory with -o")
    if force:
        _list_dataset_outputs(directory)
    for path in [] if force else manifest_paths:
        stored = read_manifest(path)
        require_same_settings(directory, {**stored.settings, "parts": stored.part[1]}, {**settings, "parts": parts})


def clear_dataset(directory: Path) -> None:
    """Delete the shards and manifests in `directory`, and no other file."""
    remove_outputs(_list_dataset_outputs(directory), directory)


def _list_dataset_outputs(directory: Path) -> list[Path]:
    """Return the shards, then the manifests. Raise `UserError` if one has been edited or is another program's."""
    manifest_paths, shard_paths = list_manifests(directory), sorted(directory.glob("shard-*.h5"))
    shard_names, valid_manifest_names = set[str](), set[str]()
    for path in manifest_paths:
        with suppress(UserError):
            shard_names.update(read_manifest(path).shards)
            valid_manifest_names.add(path.name)
    # A listed shard that cannot be opened is corrupt rather than edited, and --force is how it is recreated.
    intact_paths = [path for path in shard_paths if path.name not in shard_names or _is_readable_shard(path)]
    legacy_names = shard_names | valid_manifest_names
    require_replaceable([*manifest_paths, *intact_paths], True, lambda path: path.name in legacy_names)
    return [*shard_paths, *manifest_paths]


def _is_readable_shard(path: Path) -> bool:
    try:
        with open_shard(path):
            return True
    except UserError:
        return False
