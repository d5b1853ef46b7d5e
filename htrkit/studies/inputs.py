"""Resolve a study's datasets, text and fonts, each with a key that changes when its content changes."""

from difflib import get_close_matches
from pathlib import Path

from htrkit.core.errors import SkippedItem, UserError
from htrkit.core.filesystem import write_text
from htrkit.core.paths import DATA_ROOT
from htrkit.data.dataset import Dataset
from htrkit.models.external_encoder import ExternalEncoder
from htrkit.studies.config import RenderConfig, StudyConfig
from htrkit.studies.jobs import JobInput, ModelInput
from htrkit.tasks.frozen_encoders import is_external_source, load_external_model
from htrkit.text.starter_text import LANGUAGES, generate_starter_paragraphs

STARTER_TEXT_DIRECTORY = DATA_ROOT / "starter-text"

_STARTER_WORD_COUNT = 50_000


def resolve_inputs(config: StudyConfig) -> tuple[dict[str, JobInput], dict[str | None, JobInput], list[SkippedItem]]:
    """Return the dataset inputs by name, the text and font inputs by path, and the inputs that do not exist.

    The path None maps to the starter text.
    """
    sources = config.datasets | config.pretraining_datasets
    dataset_paths = {name: Path(source) for name, source in sources.items() if isinstance(source, str)}
    dataset_inputs = {
        name: JobInput(path, Dataset(path).fingerprint if path.exists() else name)
        for name, path in dataset_paths.items()
    }
    render_configs = [item for item in (config.synthetic, *config.datasets.values()) if isinstance(item, RenderConfig)]
    file_paths = [path for item in render_configs for path in (item.text, item.fonts)]
    file_paths.append(config.vlm.lm.text if config.vlm else None)
    file_inputs: dict[str | None, JobInput] = {
        path: JobInput(Path(path), _compute_listing_key(Path(path))) for path in file_paths if path
    }
    missing_inputs = [
        _describe_missing_input(item.path, hint)
        for inputs, hint in ((dataset_inputs, "create it with `htrkit import`"), (file_inputs, "check the path"))
        for item in inputs.values()
        if not item.path.exists()
    ]
    return dataset_inputs, file_inputs | {None: JobInput(STARTER_TEXT_DIRECTORY, "starter")}, missing_inputs


def resolve_external_encoders(config: StudyConfig) -> list[ModelInput]:
    """Load each of `config.encoders` once, which validates it and downloads it before any job starts."""
    if config.encoders and not (config.probe or config.pca):
        raise UserError("encoders are evaluated only by [probe] and [pca]; add one of those sections")
    inputs = []
    for source in config.encoders:
        if not is_external_source(source):
            raise UserError(f"encoders has {source!r}; expected a hub name, a transformers directory or module:factory")
        model = load_external_model(source, config.recipe)
        assert isinstance(model.encoder, ExternalEncoder)
        inputs.append(ModelInput(source, model.fingerprint, model.encoder.settings))
    return inputs


def write_starter_text() -> None:
    for language in LANGUAGES:
        if not (path := STARTER_TEXT_DIRECTORY / f"{language}.txt").exists():
            write_text(path, "\n\n".join(generate_starter_paragraphs(language, _STARTER_WORD_COUNT)))


def _compute_listing_key(root: Path) -> str:
    """Return the file names and sizes under `root`. Hashing gigabytes is too slow, and a copy changes the mtimes."""
    files = [path for path in (root, *root.rglob("[!.]*")) if path.is_file()]
    return repr(sorted((path.relative_to(root).as_posix(), path.stat().st_size) for path in files))


def _describe_missing_input(path: Path, hint: str) -> SkippedItem:
    if close_matches := get_close_matches(path.name, [sibling.name for sibling in path.parent.glob("*")], n=1):
        hint = f"did you mean {path.with_name(close_matches[0])}?"
    return SkippedItem(str(path), f"not found; {hint}")
