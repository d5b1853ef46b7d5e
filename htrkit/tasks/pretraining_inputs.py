"""Inputs of pretraining: the training lines, the inline probe's data, the initial weights and the tokenizer."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from htrkit.core.array_types import Indices
from htrkit.core.console import log_message
from htrkit.core.errors import UserError
from htrkit.core.filesystem import StrPath, write_text
from htrkit.core.formatting import format_count
from htrkit.core.serialization import read_json
from htrkit.data.ctc_targets import CtcTargets, build_ctc_targets
from htrkit.data.dataset import Dataset
from htrkit.data.label_selection import select_labeled_indices, select_training_indices
from htrkit.data.sampling import DatasetSubset
from htrkit.data.tokenization import sample_texts, train_tokenizer
from htrkit.models.encoder import Encoder
from htrkit.models.serialization import Weights
from htrkit.objectives import resolve_objective
from htrkit.objectives.objective import Objective
from htrkit.runtime.seeding import seed_torch
from htrkit.storage.run_directory import TOKENIZER_FILE, RunDirectory
from htrkit.tasks.pretraining_settings import PretrainSettings


@dataclass(frozen=True)
class InlineProbeData:
    dataset: Dataset
    train_indices: Indices
    targets: CtcTargets
    validation_indices: Indices


def load_training_subsets(directories: Iterable[Path], needs_text: bool) -> list[DatasetSubset]:
    """Return the training split of each dataset. Pretraining never uses another split."""
    datasets, subsets = list(map(Dataset, directories)), []
    for dataset in datasets:
        indices = select_training_indices(dataset, labeled=needs_text)
        if not len(dataset.get_split_indices("train")):
            raise UserError(f"{dataset.path}: has no training lines; import it with a train.tsv, or omit it")
        if len(indices):
            subsets.append(DatasetSubset(dataset, indices))
    if not subsets:
        raise UserError(f"{datasets[0].path}: has no transcribed training line, which this method requires; use mae")
    for dataset in datasets if needs_text else ():
        if unlabeled_count := int((~dataset.has_text[dataset.get_split_indices("train")]).sum()):
            log_message(f"{dataset.name}: excluded {format_count(unlabeled_count, 'training line')} without text")
    return subsets


def load_inline_probe_data(
    directory: StrPath | None, subsets: list[DatasetSubset], settings: PretrainSettings, seed: int
) -> InlineProbeData | None:
    """Use the dataset in `directory`, or by default the first real dataset of `subsets` that has labels."""
    real_datasets = (subset.dataset for subset in subsets if not subset.dataset.synthetic)
    candidates = (dataset for dataset in real_datasets if len(dataset.get_split_indices("train", True)) > 1)
    dataset = next(candidates, None) if directory is None else Dataset(directory)
    if dataset is None:
        return None
    train_indices, validation_indices = select_labeled_indices(dataset, seed)
    train_indices = train_indices[: settings.inline.labels]
    frame_counts = settings.encoder.line_transform.count_frames(dataset, train_indices)
    try:
        targets = build_ctc_targets(dataset, train_indices, frame_counts)
    except UserError as error:  # pretraining can proceed without the probe
        log_message(str(error))
        return None
    validation_indices = DatasetSubset(dataset, validation_indices).select_evenly_spaced(settings.inline.lines)
    return InlineProbeData(dataset, train_indices, targets, validation_indices)


def build_objective(method: str, settings: PretrainSettings, seed: int, initial_weights: Weights | None) -> Objective:
    """Initialize from `seed`, then load the encoder of `initial_weights`, and its other modules if `method` matches."""
    with seed_torch(seed):
        encoder = Encoder(settings.encoder)
        if initial_weights:
            try:
                encoder.load_state_dict(initial_weights.load_encoder().state_dict())
            except RuntimeError:
                raise UserError(
                    "--init has a different encoder architecture; use the same --size, --recipe and --set"
                ) from None
        objective = resolve_objective(method)(encoder, settings.objective, settings.augmentation)
    if initial_weights and initial_weights.origin["method"] == method:
        _load_matching_tensors(objective, initial_weights)
    return objective


def _load_matching_tensors(objective: Objective, weights: Weights) -> None:
    """Load the tensors whose name and shape match. The depth and width of a decoder or predictor may differ."""
    shapes = {name: tensor.shape for name, tensor in objective.state_dict().items()}
    expected_names, stored_names = _mask_layer_indices(shapes), _mask_layer_indices(weights.tensors)
    missing_names, unexpected_names = expected_names - stored_names, stored_names - expected_names
    # A recognizer inherits `method` from its encoder, but stores none of the objective's other modules.
    is_recognizer = "labels" in weights.origin
    # A depth of 0 leaves unmatched names on one side only; a renamed tensor leaves them on both.
    if missing_names and unexpected_names and not is_recognizer:
        raise UserError(
            f"--init has no tensor {min(missing_names)} and an unexpected tensor {min(unexpected_names)}; "
            f"specify a run of the same implementation of {weights.origin['method']}"
        )
    tensors = {name: tensor for name, tensor in weights.tensors.items() if shapes.get(name) == tensor.shape}
    objective.load_state_dict(tensors, strict=False)


def _mask_layer_indices(tensor_names: Iterable[str]) -> set[str]:
    return {re.sub(r"\.\d+\.", ".*.", name) for name in tensor_names}


def load_or_train_tokenizer(
    run: RunDirectory, initial_weights: Weights | None, subsets: list[DatasetSubset], vocabulary_size: int
) -> str:
    """Return the run's tokenizer as JSON. A new run inherits the tokenizer of `initial_weights` or trains one."""
    path = run.path / TOKENIZER_FILE
    if not path.exists():
        inherited_json = initial_weights.origin.get("tokenizer") if initial_weights else None
        if inherited_json and Tokenizer.from_str(inherited_json).get_vocab_size() >= vocabulary_size:
            inherited_json = None  # too large for this run's token embedding
        write_text(path, inherited_json or train_tokenizer(sample_texts(subsets), vocabulary_size).to_str())
    return json.dumps(read_json(path))
