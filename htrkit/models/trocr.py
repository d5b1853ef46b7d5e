"""TrOCR from `transformers`, adapted to the encoder and head interfaces. A saved run loads without the hub."""

import json
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from packaging.version import Version
from tokenizers import Tokenizer
from torch import Tensor, nn

from htrkit.core.errors import UserError
from htrkit.data.batch import Batch, TokenBatch
from htrkit.data.line_transform import LineTransform, count_strips
from htrkit.data.preprocessing import preprocess_batch
from htrkit.imaging.constants import HEIGHT, STRIP_WIDTH
from htrkit.models.ctc_head import LinePrediction, build_line_prediction
from htrkit.models.greedy_decoding import decode_greedily
from htrkit.models.loss import Loss

DEFAULT_CHECKPOINT = "microsoft/trocr-base-stage1"

_MIN_TRANSFORMERS_VERSION = Version("5.27")  # as in the trocr extra; decoding uses its `cache` argument
_IGNORE_INDEX = -100  # the default of F.cross_entropy


@dataclass(frozen=True)
class TrocrSettings:
    config: str  # JSON configuration of the encoder and the decoder
    mean: list[float]  # per color channel
    deviation: list[float]  # standard deviation per color channel
    contrast: ClassVar[bool] = False
    line_transform: ClassVar[LineTransform] = LineTransform()


class TrocrEncoder(nn.Module):
    def __init__(self, model: Any, settings: TrocrSettings) -> None:
        super().__init__()
        self.settings, self.vit = settings, model.encoder
        self.projection = getattr(model, "enc_to_dec_proj", nn.Identity())

    def encode_batch(self, batch: Batch) -> Tensor:
        """Return [lines, patches, width]. Each line is resized to the checkpoint's square input size."""
        size, columns = self.vit.config.image_size, batch.strips.view(-1, HEIGHT)
        spans = zip((batch.packing.offsets * STRIP_WIDTH).tolist(), batch.widths.tolist(), strict=False)
        lines = (columns[start : start + width].T.float() for start, width in spans)
        images = torch.cat([F.interpolate(line[None, None], size, mode="bilinear", antialias=True) for line in lines])
        mean, deviation = images.new_tensor([self.settings.mean, self.settings.deviation])[:, :, None, None]
        return self.projection(self.vit((images / 255 - mean) / deviation).last_hidden_state)

    def preprocess_and_encode(self, batch: Batch) -> Tensor:
        return self.encode_batch(preprocess_batch(batch, contrast=False))


class TrocrDecoder(nn.Module):
    STORAGE_KEY = kind = "trocr"
    charset = None  # its tokens represent any text

    def __init__(self, model: Any, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.language, self.tokenizer, config = model.decoder, tokenizer, model.decoder.config
        self.end_token, self.context_length = config.eos_token_id, config.max_position_embeddings - 2
        start_tokens = (getattr(source, "decoder_start_token_id", None) for source in (model.config, config))
        self.start_token = next((token for token in start_tokens if token is not None), self.end_token)
        if not config.use_learned_position_embeddings:
            # transformers does not register this table as a buffer, so it is neither loaded nor moved to the device.
            positions = self.language.model.decoder.embed_positions
            table = positions.get_embedding(*vars(positions).pop("weights").shape, positions.padding_idx)
            positions.register_buffer("weights", table, persistent=False)
        tokenizer.encode_special_tokens = True  # encodes "</s>" in a transcription as ordinary text
        tokenizer.no_padding()
        tokenizer.no_truncation()

    @property
    def config(self) -> dict[str, Any]:
        """The tokenizer, as stored in a weights file. The architecture is in `TrocrSettings`."""
        return {"tokenizer": self.tokenizer.to_str()}

    def encode_text(self, text: str) -> list[int]:
        return [*self.tokenizer.encode(text, add_special_tokens=False).ids, self.end_token]

    def compute_loss(self, features: Tensor, texts: TokenBatch) -> Loss:
        lines = [texts.tokens[start:end] for start, end in pairwise(texts.packing.offsets.tolist())]
        targets = nn.utils.rnn.pad_sequence(lines, batch_first=True, padding_value=_IGNORE_INDEX)
        input_ids = F.pad(targets[:, :-1].clamp(min=0), (1, 0), value=self.start_token)
        logits = self.language(input_ids=input_ids, encoder_hidden_states=features, use_cache=False).logits
        return Loss(
            F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum"), sum(map(len, lines))
        )

    def predict_lines(self, features: Tensor, batch: Batch) -> list[LinePrediction]:
        cache: Any = None

        def compute_next_logits(tokens: Tensor) -> Tensor:
            nonlocal cache
            output = self.language(
                input_ids=tokens[:, None], encoder_hidden_states=features, cache=cache, use_cache=True
            )
            cache = output.cache
            return output.logits[:, -1]

        def reorder_cache(order: Tensor) -> None:
            nonlocal features
            features = features[order]
            cache.reorder_cache(order)

        max_lengths = [min(self.context_length, count_strips(width)) for width in batch.widths.tolist()]
        initial_logits = compute_next_logits(torch.full((len(max_lengths),), self.start_token, device=features.device))
        sequences = decode_greedily(initial_logits, compute_next_logits, reorder_cache, self.end_token, max_lengths)
        return [
            build_line_prediction(self.tokenizer.decode(tokens).replace("\ufffd", ""), score)
            for tokens, score in sequences
        ]


def fetch_trocr(checkpoint: str) -> tuple[TrocrEncoder, TrocrDecoder]:
    """Load `checkpoint`, which is a model name on the Hugging Face hub or a directory."""
    transformers = import_transformers()
    try:
        model = transformers.VisionEncoderDecoderModel.from_pretrained(checkpoint, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint).backend_tokenizer
        image_config, _ = transformers.ImageProcessingMixin.get_image_processor_dict(checkpoint)
    except (OSError, ValueError, ImportError) as error:
        raise UserError(
            f"{checkpoint}: cannot be loaded ({' '.join(str(error).split())[:300]}). On a host with access to the hub, "
            f"run `hf download {DEFAULT_CHECKPOINT} --local-dir trocr`, and then pass --checkpoint trocr"
        ) from error
    if not 0 < (vocabulary_size := tokenizer.get_vocab_size()) <= model.decoder.config.vocab_size:
        raise UserError(
            f"{checkpoint}: its tokenizer has {vocabulary_size:,} tokens and its decoder "
            f"{model.decoder.config.vocab_size:,}; "
            f"download a matching pair with `hf download {DEFAULT_CHECKPOINT} --local-dir trocr`"
        )
    model.config._name_or_path = ""
    config = model.config.to_json_string(use_diff=False)
    settings = TrocrSettings(config, image_config["image_mean"], image_config["image_std"])
    return TrocrEncoder(model, settings), TrocrDecoder(model, tokenizer)


def build_trocr(settings: TrocrSettings, tokenizer: Tokenizer) -> tuple[TrocrEncoder, TrocrDecoder]:
    """Build the model with random weights."""
    transformers = import_transformers()
    config = transformers.VisionEncoderDecoderConfig.from_dict(json.loads(settings.config))
    model = transformers.VisionEncoderDecoderModel(config)
    return TrocrEncoder(model, settings), TrocrDecoder(model, tokenizer)


def import_transformers(feature: str = "TrOCR", extra: str = "trocr") -> Any:
    try:
        import transformers
    except ImportError:
        raise UserError(
            f"{feature} requires the {extra} extra; in the htrkit source directory, run pip install '.[{extra}]'"
        ) from None
    if Version(transformers.__version__) < _MIN_TRANSFORMERS_VERSION:
        raise UserError(
            f"{feature} requires transformers {_MIN_TRANSFORMERS_VERSION} or later, and {transformers.__version__} is "
            f"installed; run pip install 'transformers>={_MIN_TRANSFORMERS_VERSION}'"
        )
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers
