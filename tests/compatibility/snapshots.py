"""JSON summaries of htrkit's output. The fixture generator stores them, and the tests recompute and compare them."""

import hashlib
import inspect
import json
from pathlib import Path

import h5py
import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file

import htrkit

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format_v1"
SAMPLES_PER_TENSOR = 32
NEW_RUN_STEPS = 4


def collect_key_paths(value, prefix=""):
    """Return the dotted path of every key in a JSON value. The items of a list share one path."""
    if isinstance(value, list):
        return {path for item in value for path in collect_key_paths(item, prefix)}
    if not isinstance(value, dict):
        return set()
    nested_paths = {path for key, item in value.items() for path in collect_key_paths(item, f"{prefix}{key}.")}
    return {prefix + key for key in value} | nested_paths


def describe_file(path):
    """Return the names that make up a file's format: keys, and arrays with their dtypes and shapes."""
    if path.suffix == ".json" and path.name != "tokenizer.json":
        return collect_key_paths(json.loads(path.read_bytes()))
    if path.suffix == ".jsonl":
        return collect_key_paths([json.loads(row) for row in path.read_bytes().splitlines()])
    if path.suffix == ".safetensors":
        with safe_open(path, "numpy") as file:
            metadata_keys = collect_key_paths(json.loads(file.metadata()["htrkit"]), "metadata.")
        # The sizes of the n-gram arrays depend on the model's predictions.
        return metadata_keys | {
            f"{name} {array.dtype} {'' if name.startswith('ngrams.') else list(array.shape)}".strip()
            for name, array in load_file(path).items()
        }
    if path.suffix == ".h5":
        with h5py.File(path) as shard:
            names = [f"codec {shard.attrs['codec']}", *(f"attribute {name}" for name in shard.attrs)]
            shard.visititems(lambda name, item: names.append(f"{name} {getattr(item, 'dtype', 'group')}"))
        return set(names)
    return set()


def describe_directory(directory):
    """Map each file of a run or dataset, except TensorBoard events, to the result of `describe_file`."""
    paths = [path for path in sorted(Path(directory).rglob("*")) if path.is_file() and "tensorboard" not in path.parts]
    return {path.relative_to(directory).as_posix(): sorted(describe_file(path)) for path in paths}


def summarize_dataset(directory):
    return [
        [line.id, line.text, line.split, line.language, line.page, line.origin, hash_image(line.image)]
        for line in htrkit.Dataset(directory)
    ]


def hash_image(image):
    return f"{image.shape} {hashlib.sha256(image.tobytes()).hexdigest()[:12]}"


def summarize_array(array):
    """Return the root mean square of all elements, followed by evenly spaced elements."""
    values = np.asarray(array, np.float64).ravel()
    indices = np.linspace(0, len(values) - 1, min(len(values), SAMPLES_PER_TENSOR)).astype(int)
    return [float(f"{value:.7g}") for value in (np.sqrt(np.mean(values**2)), *values[indices])]


def summarize_weights(run_directory):
    """Summarize every tensor of a run, including those of its stages and probe heads.

    The n-grams are listed under the weights file, where format 1 stored them.
    """
    return {
        f"{path.relative_to(run_directory).as_posix().replace('ngrams.', 'weights.')} {name}": summarize_array(array)
        for path in sorted(Path(run_directory).rglob("*.safetensors"))
        for name, array in load_file(path).items()
    }


def load_test_lines():
    return [line for line in htrkit.Dataset("data/imported") if line.split == "test"]


def summarize_features(run_directory):
    return summarize_array(np.concatenate(htrkit.load(run_directory, device="cpu").features(load_test_lines())))


def transcribe_test_lines(run_directory):
    predictions = htrkit.load(run_directory, device="cpu").read(load_test_lines())
    return [[prediction.text, prediction.confidence] for prediction in predictions]


def list_parameter_names(exported_name):
    parameters = inspect.signature(getattr(htrkit, exported_name)).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
