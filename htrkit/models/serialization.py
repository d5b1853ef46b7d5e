"""Self-contained weights files: the tensors, the architecture, and the head's charset or tokenizer."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from htrkit.core.errors import UserError
from htrkit.core.migrations import fill_missing_text_order
from htrkit.models.beam_search import BeamSearch
from htrkit.models.crnn import ConvolutionSettings
from htrkit.models.ctc_head import CtcHead
from htrkit.models.encoder import AnyEncoder, EncoderSettings, build_encoder
from htrkit.models.language_model import LanguageModel, LanguageModelSettings
from htrkit.models.ngram_model import NgramModel
from htrkit.models.trocr import TrocrDecoder, TrocrEncoder, TrocrSettings, build_trocr
from htrkit.models.vlm_decoder import ProjectorSettings, VlmDecoder
from htrkit.pretrained import resolve_run_path
from htrkit.storage.run_directory import NGRAMS_FILE, WEIGHTS_FILE, RunDirectory
from htrkit.storage.tensor_file import compute_checksum, load_tensors, save_tensors, select_by_prefix

ImageEncoder = AnyEncoder | TrocrEncoder
AnyHead = CtcHead | VlmDecoder | TrocrDecoder

_EXTERNAL_ENCODER_KEY = "external_encoder"


@dataclass(frozen=True)
class Weights:
    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, Any]

    @property
    def origin(self) -> dict[str, Any]:
        """The training provenance: method, size, recipe, datasets, steps and labels."""
        return self.metadata["origin"]

    @property
    def fingerprint(self) -> str:
        return f"{self.metadata['crc32']:08x}"

    def load_encoder(self) -> AnyEncoder:
        """Return the frozen encoder: the EMA teacher if the objective has one."""
        if TrocrDecoder.STORAGE_KEY in self.metadata:
            raise UserError("a TrOCR run has no strip encoder; to train it further, use `htrkit vlm baseline --init`")
        settings_type = ConvolutionSettings if self.metadata.get("crnn") else EncoderSettings
        with torch.device("meta"):
            encoder = build_encoder(settings_type(**self.metadata["encoder"]))
        state = select_by_prefix("teachers.encoder.", self.tensors) or select_by_prefix("encoder.", self.tensors)
        encoder.load_state_dict(state, assign=True)
        return encoder.requires_grad_(False).eval()

    def load_ctc_head(self) -> CtcHead | None:
        if CtcHead.STORAGE_KEY not in self.metadata:
            return None
        head = CtcHead(**fill_missing_text_order(self.metadata[CtcHead.STORAGE_KEY]))
        head.load_state_dict(select_by_prefix(f"{CtcHead.STORAGE_KEY}.", self.tensors))
        if beam := self.metadata.get("beam"):
            arrays = {name: tensor.numpy() for name, tensor in select_by_prefix("ngrams.", self.tensors).items()}
            head.beam = BeamSearch(NgramModel(head.charset, beam["order"], **arrays), beam["weight"], beam["bonus"])
        return head.requires_grad_(False).eval()

    def load_recognizer(self) -> tuple[ImageEncoder, AnyHead | None]:
        """Return the frozen encoder and head. The head is None if the file has none."""
        encoder: ImageEncoder
        head: AnyHead
        if config := self.metadata.get(TrocrDecoder.STORAGE_KEY):
            tokenizer = Tokenizer.from_str(config["tokenizer"])
            encoder, head = build_trocr(TrocrSettings(**self.metadata["encoder"]), tokenizer)
        elif config := self.metadata.get(VlmDecoder.STORAGE_KEY):
            encoder, projector_settings = self.load_encoder(), ProjectorSettings(**config["projector"])
            with torch.device("meta"):
                head = VlmDecoder(encoder.settings.width, projector_settings, _build_language_model(config))
            head.visual_order = fill_missing_text_order(config)["visual_order"]
        else:
            return self.load_encoder(), self.load_ctc_head()
        self.restore_modules(encoder, head)
        return encoder.requires_grad_(False).eval(), head.requires_grad_(False).eval()

    def restore_modules(self, encoder: ImageEncoder, head: AnyHead) -> None:
        for key, module in (("encoder", encoder), (head.STORAGE_KEY, head)):
            module.load_state_dict(select_by_prefix(f"{key}.", self.tensors), assign=next(module.parameters()).is_meta)

    def load_language_model(self) -> LanguageModel:
        with torch.device("meta"):
            model = _build_language_model(self.metadata)
        model.load_state_dict(self.tensors, assign=True)
        return model


def _build_language_model(config: Mapping[str, Any]) -> LanguageModel:
    return LanguageModel(LanguageModelSettings(**config["language"]), Tokenizer.from_str(config["tokenizer"]))


def read_weights(source: Path, part: str = "encoder") -> Weights:
    """Read a run directory or a weights file, such as a milestone. It must contain `part`: "encoder" or "language"."""
    source = resolve_run_path(source)
    if not source.is_file():
        RunDirectory(source).read_record()
        source = source / WEIGHTS_FILE
        if not source.exists():
            raise UserError(f"{source.parent}: has no weights yet; run its command again to resume it")
    tensors, metadata = load_tensors(source)
    if part == "language" and part not in metadata:
        raise UserError(f"{source}: is not a language model; train one with `htrkit vlm lm --text DIRECTORY`")
    if part not in metadata and "language" in metadata:
        raise UserError(f"{source}: is a language model, with no encoder; pass it to `htrkit vlm align --lm`")
    if part not in metadata and _EXTERNAL_ENCODER_KEY in metadata:
        raise UserError(
            f"{source}: is a probe of {metadata[_EXTERNAL_ENCODER_KEY]}, whose weights and code a run does not store; "
            "use `htrkit report` for its scores, or specify a run of an htrkit encoder"
        )
    if part not in metadata:
        raise UserError(f"{source}: contains no encoder; specify the run directory or its {WEIGHTS_FILE}")
    if "beam" not in metadata and (ngrams_path := source.with_name(NGRAMS_FILE)).is_file():
        ngram_tensors, ngram_metadata = load_tensors(ngrams_path)
        if ngram_metadata.get("weights_crc32") == metadata["crc32"]:
            return Weights(tensors | ngram_tensors, metadata | {"beam": ngram_metadata["beam"]})
    return Weights(tensors, metadata)


def save_head(path: Path, head: CtcHead) -> None:
    save_tensors(path, head.state_dict(prefix=f"{head.STORAGE_KEY}."), {head.STORAGE_KEY: head.config})


def save_external_probe(path: Path, encoder_name: str, head: CtcHead, origin: Mapping[str, Any]) -> None:
    """Write only the head. `encoder_name` is for messages: loading never imports or downloads it."""
    metadata = {_EXTERNAL_ENCODER_KEY: encoder_name, head.STORAGE_KEY: head.config, "origin": origin}
    save_tensors(path, head.state_dict(prefix=f"{head.STORAGE_KEY}."), metadata)


def read_head(path: Path) -> CtcHead:
    head = Weights(*load_tensors(path)).load_ctc_head()
    assert head
    return head


def save_recognizer(path: Path, encoder: ImageEncoder, head: AnyHead, origin: Mapping[str, Any]) -> None:
    """Write one file, which includes the head's n-grams if it has any."""
    weights = _collect_weights(encoder, head, origin)
    save_tensors(path, weights.tensors, weights.metadata)


def save_shareable_recognizer(path: Path, encoder: ImageEncoder, head: AnyHead, origin: Mapping[str, Any]) -> None:
    """Write the weights to `path`, and the n-grams, from which their text can be recovered, to a file beside it."""
    _save_with_separate_ngrams(path, _collect_weights(encoder, head, origin))


def copy_recognizer(source: Path, path: Path) -> None:
    """Copy the recognizer of a run directory or weights file to `path`, as `save_shareable_recognizer` stores it."""
    _save_with_separate_ngrams(path, read_weights(source))


def _collect_weights(encoder: ImageEncoder, head: AnyHead, origin: Mapping[str, Any]) -> Weights:
    is_crnn = isinstance(encoder.settings, ConvolutionSettings)
    metadata = {"encoder": asdict(encoder.settings), "crnn": is_crnn, head.STORAGE_KEY: head.config, "origin": origin}
    tensors = encoder.state_dict(prefix="encoder.") | head.state_dict(prefix=f"{head.STORAGE_KEY}.")
    if isinstance(head, CtcHead) and (beam := head.beam):
        metadata["beam"] = {"order": beam.ngrams.order, "weight": beam.weight, "bonus": beam.bonus}
        for name in ("keys", "shares", "backoffs", "mixture"):
            tensors[f"ngrams.{name}"] = torch.from_numpy(getattr(beam.ngrams, name))
    return Weights(tensors, metadata)


def _save_with_separate_ngrams(path: Path, weights: Weights) -> None:
    ngram_tensors = {name: tensor for name, tensor in weights.tensors.items() if name.startswith("ngrams.")}
    tensors = {name: tensor.cpu() for name, tensor in weights.tensors.items() if name not in ngram_tensors}
    if ngram_tensors:  # written first: until the weights follow, the checksum prevents a mismatched pair
        ngram_metadata = {"beam": weights.metadata["beam"], "weights_crc32": compute_checksum(tensors)}
        save_tensors(path.with_name(NGRAMS_FILE), ngram_tensors, ngram_metadata)
    else:
        path.with_name(NGRAMS_FILE).unlink(missing_ok=True)
    save_tensors(path, tensors, {key: value for key, value in weights.metadata.items() if key not in ("beam", "crc32")})


def save_language_model(path: Path, model: LanguageModel, origin: Mapping[str, Any]) -> None:
    metadata = {"language": asdict(model.settings), "tokenizer": model.tokenizer.to_str(), "origin": origin}
    save_tensors(path, model.state_dict(), metadata)
