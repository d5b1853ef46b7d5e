"""Image backbones from `transformers` and `timm`, as modules from a grayscale line to a feature map."""

import inspect
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from htrkit.core.errors import UserError
from htrkit.data.batch import round_up
from htrkit.models.trocr import import_transformers

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

FeatureExtractor = Callable[[Any, Tensor], Tensor]  # (backbone, RGB images) -> tokens or a feature map
ModelWithControl = tuple[nn.Module, Callable[[], nn.Module]]  # the model, and a factory of an untrained one


class HubBackbone(nn.Module):
    """Scale a line to `height`, rounded up to whole patches, and return [lines, channels, rows, columns]."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        extract_features: FeatureExtractor,
        height: int,
        patch_size: int | Sequence[int],
        normalization: tuple[Sequence[float], Sequence[float]],
    ) -> None:
        super().__init__()
        self.backbone, self.extract_features = backbone, extract_features
        self.patch_size = patch_size if isinstance(patch_size, int) else patch_size[0]
        self.height = round_up(height, self.patch_size)
        for name, values in zip(("mean", "std"), normalization, strict=True):
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        scaled_width = max(self.height, round(images.shape[3] * self.height / images.shape[2]))
        size = self.height, round_up(scaled_width, self.patch_size)
        scaled_images = F.interpolate(images, size, mode="bilinear", antialias=True)
        features = self.extract_features(self.backbone, (scaled_images - self.mean) / self.std)
        if features.ndim == 4:
            return features
        row_count, column_count = (length // self.patch_size for length in size)
        patches = features[:, -row_count * column_count :]  # class and register tokens come first
        return patches.unflatten(1, (row_count, column_count)).permute(0, 3, 1, 2)


def fetch_transformers_model(name: str, height: int, layer: int) -> ModelWithControl:
    """Load a hub model or a directory, without executing its code. `layer` 0 selects the final output."""
    transformers = import_transformers(name, "hub")
    try:
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
        image_config, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
    except (OSError, ValueError, ImportError) as error:
        raise _create_load_error(name, error) from error
    normalization = image_config.get("image_mean", _IMAGENET_MEAN), image_config.get("image_std", _IMAGENET_STD)

    def extract_features(backbone: Any, images: Tensor) -> Tensor:
        parameter_names = inspect.signature(backbone.forward).parameters
        keywords = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in parameter_names else {}
        if "noise" in parameter_names:  # ViTMAE shuffles its patches by this value
            patch_count = images[0, 0].numel() // backbone.config.patch_size**2
            keywords["noise"] = torch.arange(patch_count, device=images.device).expand(len(images), -1)  # type: ignore[assignment]
        output = backbone(pixel_values=images, output_hidden_states=bool(layer), **keywords)
        if layer and layer >= len(output.hidden_states):
            raise UserError(f"{name}: layer is {layer}; expected at most {len(output.hidden_states) - 1}")
        return output.hidden_states[layer] if layer else output.last_hidden_state

    def wrap_model(full_model: Any) -> nn.Module:
        backbone = getattr(full_model, "vision_model", full_model)  # the image tower of CLIP and SigLIP
        if "pixel_values" not in inspect.signature(backbone.forward).parameters:
            raise UserError(f"{name}: is a {type(backbone).__name__}, which takes no images; specify an image model")
        if hasattr(backbone.config, "mask_ratio"):
            backbone.config.mask_ratio = 0.0
        patch_size = getattr(backbone.config, "patch_size", 1)
        return HubBackbone(backbone, extract_features, height, patch_size, normalization)

    return wrap_model(model), lambda: wrap_model(transformers.AutoModel.from_config(model.config, dtype=torch.float32))


def fetch_timm_model(name: str, height: int, layer: int) -> ModelWithControl:
    """Load `timm/ARCHITECTURE.TAG`. `layer` 0 selects the final feature map."""
    try:
        timm = import_module("timm")
    except ImportError:
        raise UserError(f"{name} requires timm; run pip install timm") from None

    def extract_features(backbone: Any, images: Tensor) -> Tensor:
        indices = [layer - 1] if layer else 1
        return backbone.forward_intermediates(images, indices=indices, norm=not layer, intermediates_only=True)[-1]

    def build_model(pretrained: bool) -> nn.Module:
        architecture = name.removeprefix("timm/")
        try:
            backbone = timm.create_model(architecture, pretrained=pretrained, dynamic_img_size=True)
        except TypeError:  # only models with position embeddings have that parameter
            backbone = timm.create_model(architecture, pretrained=pretrained)
        patch_size = getattr(getattr(backbone, "patch_embed", None), "patch_size", 1)
        normalization = backbone.pretrained_cfg["mean"], backbone.pretrained_cfg["std"]
        return HubBackbone(backbone, extract_features, height, patch_size, normalization)

    try:
        return build_model(True), lambda: build_model(False)
    except (OSError, RuntimeError, ValueError) as error:
        raise _create_load_error(name, error) from error


def _create_load_error(name: str, error: Exception) -> UserError:
    return UserError(
        f"{name}: is not a run, and cannot be loaded as a Hugging Face or timm model "
        f"({' '.join(str(error).split())[:300]}); check the name and the connection to the hub"
    )
