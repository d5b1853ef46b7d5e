"""The model that a round of `htrkit train` starts from: the previous round's, the built-in one, or `--encoder`."""

import unicodedata
from collections.abc import Sequence
from dataclasses import fields, replace

from htrkit.core.filesystem import StrPath
from htrkit.core.serialization import flatten_mapping
from htrkit.models.crnn import ConvolutionSettings
from htrkit.pretrained import BUILTIN_NAME, BUILTIN_WEIGHTS_PATH
from htrkit.runtime.context import ExecutionContext
from htrkit.tasks.finetuning import initialize_finetuning
from htrkit.tasks.initialization import InitialModel
from htrkit.tasks.options import TrainingOptions
from htrkit.tasks.rounds import Round
from htrkit.tasks.self_training import TrainSettings

_MIN_LATIN_FRACTION = 0.5  # of the letters
_ARCHITECTURE_SETTINGS = {"hidden", "layers", "shortcut", *(field.name for field in fields(ConvolutionSettings))}
_PREVIOUS_ROUND_NAME = "previous round"


def select_default_encoder(transcriptions: Sequence[str], options: TrainingOptions) -> StrPath:
    """Return the built-in recognizer, or "crnn" if the script is not Latin or the settings specify an architecture."""
    setting_names = {key.rpartition(".")[2] for layer in options.read_overrides() for key in flatten_mapping(layer)}
    letters = [character for text in transcriptions for character in text if character.isalpha()]
    latin_count = sum(unicodedata.name(letter, "").startswith("LATIN") for letter in letters)
    is_latin = latin_count >= _MIN_LATIN_FRACTION * len(letters)
    return BUILTIN_WEIGHTS_PATH if is_latin and setting_names.isdisjoint(_ARCHITECTURE_SETTINGS) else "crnn"


def load_starting_model(
    training_round: Round, encoder: StrPath, options: TrainingOptions, context: ExecutionContext
) -> tuple[InitialModel, TrainSettings]:
    """Load the round's starting weights if it has any, otherwise `encoder`."""
    weights_path = training_round.starting_weights
    model, settings = initialize_finetuning(weights_path or encoder, None, options, context, TrainSettings)
    if weights_path:
        name = training_round.record["about"]["encoder"]["name"] if training_round.number == 1 else _PREVIOUS_ROUND_NAME
        model = replace(model, name=name)
    return model, replace(settings, checks=1)  # checkpoint selection on so few validation lines would only fit noise


def describe_starting_model(model: InitialModel) -> str:
    return {BUILTIN_NAME: "built-in model", _PREVIOUS_ROUND_NAME: model.name}.get(model.name, "starting model")
