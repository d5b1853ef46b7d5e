"""Initial weights of a run: loaded from another run, or randomly initialized."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from htrkit.core.console import log_message
from htrkit.core.errors import UserError, require_choice
from htrkit.core.filesystem import StrPath
from htrkit.models.crnn import ConvolutionSettings
from htrkit.models.ctc_head import CtcHead
from htrkit.models.encoder import SIZES, AnyEncoder, EncoderSettings, build_encoder
from htrkit.models.serialization import Weights, read_weights
from htrkit.objectives.mae import MAE
from htrkit.pretrained import resolve_run_path
from htrkit.runtime.context import ExecutionContext
from htrkit.runtime.seeding import seed_torch
from htrkit.settings import apply_overrides
from htrkit.storage.results import read_result
from htrkit.storage.run_directory import RunDirectory
from htrkit.tasks.pretraining_settings import resolve_pretraining_settings


@dataclass(frozen=True)
class WeightSource:
    """Provenance of a run's initial weights."""

    name: str
    fingerprint: str
    origin: dict[str, Any]
    input_paths: list[Path]  # run directories or weights files; empty for random weights


@dataclass(frozen=True)
class InitialModel(WeightSource):
    encoder: AnyEncoder
    head: CtcHead | None = None


def load_weight_source(source: StrPath, component: str = "encoder") -> tuple[WeightSource, Weights]:
    """Read a run directory or weights file, which must contain `component`."""
    path = resolve_run_path(source)
    weights = read_weights(path, component)
    origin = {key: value for key, value in weights.origin.items() if key != "tokenizer"}
    if path.is_dir() and not read_result(RunDirectory(path)).finished:
        log_message(f"{source}: is unfinished; using its weights from step {origin['steps']:,}")
    name = path.resolve().name.removesuffix(".safetensors")
    return WeightSource(name, weights.fingerprint, origin, [path.resolve()]), weights


def create_random_weight_source(name: str, method: str, size: str, recipe: str, seed: int) -> WeightSource:
    origin = {"method": method, "size": size, "recipe": recipe, "seed": seed, "datasets": [], "regime": "none"}
    return WeightSource(name, f"{method} {size}", origin, [])


def load_initial_model(
    source: StrPath, size: str | None, recipe: str, seed: int, context: ExecutionContext
) -> InitialModel:
    """Load a frozen encoder and its CTC head, if any. `source` is a run directory, a weights file or "random"."""
    if not is_random_source(source):
        weight_source, weights = load_weight_source(source)
        if size not in (None, stored_size := weight_source.origin["size"]):
            raise UserError(f"{source}: its encoder size is {stored_size}, not {size}; omit --size")
        return InitialModel(**vars(weight_source), encoder=weights.load_encoder(), head=weights.load_ctc_head())
    size = size or context.default_size
    require_choice("size", size, SIZES)
    settings = apply_overrides(_get_default_architecture(recipe, size), split_source_overrides(source)[1])
    weight_source = create_random_weight_source(f"random-{size}", "random", size, recipe, seed)
    if changes := format_random_source(settings, recipe, size).partition(":")[2]:
        origin = weight_source.origin | {"settings": asdict(settings)}
        weight_source = WeightSource(f"{weight_source.name}-{changes}", f"random {size} {changes}", origin, [])
    return InitialModel(**vars(weight_source), encoder=build_random_encoder(settings, seed))


def is_random_source(source: StrPath) -> bool:
    return isinstance(source, str) and split_source_overrides(source)[0] == "random"


def split_source_overrides(source: StrPath) -> tuple[str, dict[str, str]]:
    """Split `NAME:key=value,key=value`. A source without that suffix, or an existing path, has no overrides."""
    name, separator, suffix = str(source).rpartition(":")
    if not separator or "=" not in suffix or Path(source).exists():
        return str(source), {}
    return name, {key: value for key, _, value in (item.partition("=") for item in suffix.split(","))}


def format_random_source(settings: EncoderSettings, recipe: str, size: str) -> str:
    """Return the source of a random encoder with `settings`, such as "random" or "random:depth=2"."""
    defaults = asdict(_get_default_architecture(recipe, size))
    changes = [f"{key}={value}".lower() for key, value in asdict(settings).items() if value != defaults[key]]
    return f"random:{','.join(changes)}" if changes else "random"


def _get_default_architecture(recipe: str, size: str) -> EncoderSettings:
    return resolve_pretraining_settings(MAE, recipe, size, False).encoder


def build_random_encoder(settings: EncoderSettings | ConvolutionSettings, seed: int) -> AnyEncoder:
    with seed_torch(seed):
        return build_encoder(settings).requires_grad_(False).eval()


def require_same_architecture(source: StrPath, stored: object, requested: object, field_names: list[str]) -> None:
    """Raise if overrides changed one of `field_names`, the settings that the weights of `source` determine."""
    for name in field_names:
        if getattr(requested, name) != getattr(stored, name):
            raise UserError(f"{source}: its stored architecture determines the setting {name}; remove that override")
