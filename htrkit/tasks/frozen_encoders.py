"""The encoders that `probe` and `pca` evaluate: runs, random weights, and models that htrkit did not train."""

import re
import zlib
from copy import deepcopy
from dataclasses import asdict, dataclass
from pathlib import Path

from torch import nn

from htrkit.core.errors import UserError
from htrkit.core.filesystem import StrPath
from htrkit.core.paths import DATA_ROOT, RUNS_ROOT
from htrkit.core.plugins import compute_source_checksum, import_object, is_object_reference
from htrkit.imaging.constants import HEIGHT
from htrkit.models.encoder import AnyEncoder
from htrkit.models.external_encoder import ExternalEncoder
from htrkit.models.hub_models import fetch_timm_model, fetch_transformers_model
from htrkit.runtime.context import ExecutionContext
from htrkit.runtime.seeding import seed_torch
from htrkit.settings import apply_overrides, setting
from htrkit.storage.run_directory import RECORD_FILE
from htrkit.tasks.initialization import (
    WeightSource,
    build_random_encoder,
    is_random_source,
    load_initial_model,
    split_source_overrides,
)

EncoderSource = StrPath | nn.Module
FrozenEncoder = AnyEncoder | ExternalEncoder

_HUB_NAME_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class FrozenModel(WeightSource):
    encoder: FrozenEncoder


@dataclass(frozen=True)
class _HubSettings:
    height: int = setting(HEIGHT, 16, 1024)  # lines are scaled to this height
    layer: int = setting(0)  # 1-based; 0 is the final output


def load_frozen_model(
    source: EncoderSource, size: str | None, recipe: str, seed: int, context: ExecutionContext
) -> FrozenModel:
    """`source` is a run directory, a weights file, "random", or a source that `load_external_model` accepts."""
    if not isinstance(source, nn.Module) and not is_external_source(source):
        model = load_initial_model(source, size, recipe, seed, context)
        return FrozenModel(model.name, model.fingerprint, model.origin, model.input_paths, model.encoder)
    if size:
        raise UserError(f"--size {size} does not apply to an encoder that htrkit did not train; omit it")
    return load_external_model(source, recipe)


def is_external_source(source: StrPath) -> bool:
    """`owner/name` is a hub name only if `owner` is no local directory, so a mistyped run is not sent to the hub."""
    name, _ = split_source_overrides(source)
    path = Path(name)
    if is_random_source(source):
        return False
    if path.exists():
        return (path / "config.json").is_file() and not (path / RECORD_FILE).exists()
    is_local = path.parent.exists() or path.parent in (RUNS_ROOT, DATA_ROOT) or path.suffix == ".safetensors"
    is_hub_name = _HUB_NAME_PATTERN.fullmatch(name) and not is_local
    return isinstance(source, str) and bool(is_hub_name or is_object_reference(name))


def load_external_model(source: EncoderSource, recipe: str) -> FrozenModel:
    """Load a module, `module:factory`, a hub name or a `transformers` directory. It does not depend on a seed."""
    with seed_torch(0):
        encoder, settings = _build_external_encoder(source, contrast=recipe != "paper")
    settings = {"encoder": encoder.name, **settings, "weights": f"{encoder.settings.checksum:08x}"}
    method = settings["encoder"]  # without overrides, which the report adds where they distinguish rows
    origin = {"method": method, "size": method, "recipe": recipe, "datasets": [], "regime": "none"}
    fingerprint = f"{zlib.crc32(repr((settings, recipe)).encode()):08x}"
    return FrozenModel(encoder.name, fingerprint, origin | {"settings": settings}, [], encoder)


def build_random_control(encoder: FrozenEncoder, seed: int) -> FrozenEncoder:
    """Return an encoder of the same architecture with random weights."""
    if not isinstance(encoder, ExternalEncoder):
        return build_random_encoder(encoder.settings, seed)
    with seed_torch(seed):
        return encoder.build_random_control()


def _build_external_encoder(source: EncoderSource, contrast: bool) -> tuple[ExternalEncoder, dict[str, object]]:
    """Return the encoder, and the values besides its weights that determine its features."""
    if isinstance(source, nn.Module):  # copied, because the encoder freezes and moves it
        structure = zlib.crc32(re.sub(" at 0x[0-9a-fA-F]+", "", repr(source)).encode())
        settings = {"structure": f"{structure:08x}", "code": compute_source_checksum(type(source))}
        return ExternalEncoder(type(source).__name__, deepcopy(source), contrast), dict(settings)
    if is_object_reference(reference := str(source)):
        factory = import_object(reference)
        module = factory() if callable(factory) and not isinstance(factory, nn.Module) else factory
        if not isinstance(module, nn.Module):
            raise UserError(f"{reference}: gives a {type(module).__name__}; expected a factory of a torch.nn.Module")
        return ExternalEncoder(reference, module, contrast), {"code": compute_source_checksum(factory)}
    name, overrides = split_source_overrides(source)
    if is_object_reference(name):
        raise UserError(f"{source}: a factory takes no settings; define one factory for each variant")
    hub_settings, is_directory = apply_overrides(_HubSettings(), overrides), Path(name).is_dir()
    fetch_model = fetch_timm_model if name.startswith("timm/") and not is_directory else fetch_transformers_model
    model, build_untrained_model = fetch_model(name, hub_settings.height, hub_settings.layer)
    display_name = Path(name).resolve().name if is_directory else name
    variant_name = " ".join([display_name, *(f"{key}={value}" for key, value in overrides.items())])
    encoder = ExternalEncoder(variant_name, model, contrast, build_untrained_model)
    return encoder, {"encoder": display_name, **asdict(hub_settings)}
