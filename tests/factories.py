"""Factories for the line images, import sources, batches and models that tests use."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from htrkit.data.batch import pack_images
from htrkit.data.tokenization import pack_texts, train_tokenizer
from htrkit.models.encoder import Encoder
from htrkit.objectives import OBJECTIVES
from htrkit.tasks.pretraining_settings import resolve_pretraining_settings

ALPHABET = "abcdé"
SMALL_SETTINGS = {"encoder.width": 32, "encoder.heads": 1, "encoder.mlp_ratio": 1, "batch": 4}
SMALL_FLAGS = ["--size=tiny", *(f"--set={key}={value}" for key, value in SMALL_SETTINGS.items())]
# Straightening is disabled because the test glyphs differ only in vertical position.
SMALL_CRNN_SETTINGS = {"channels": 8, "width": 32, "hidden": 16, "straighten": False}


def render_test_line(text):
    """Render each letter of `text` as a rectangle whose vertical position encodes its index in `ALPHABET`."""
    image = np.full((64, 12 * len(text) + 5), 220, np.uint8)
    for index, letter in enumerate(text):
        top = 4 + 11 * ALPHABET.find(letter)
        image[max(0, top) : top + 10, 12 * index + 4 : 12 * index + 10] = 30
    return image


def write_line_source(directory, train=48, val=8, test=16, labeled=True, seed=0):
    """Write line images and one TSV file per split. `train`, `val` and `test` are line counts."""
    random = np.random.default_rng(seed)
    (directory / "images").mkdir(parents=True)
    for split, line_count in {"train": train, "val": val, "test": test}.items():
        rows = []
        for index in range(line_count):
            text = "".join(random.choice(list(ALPHABET), random.integers(3, 9)))
            image_name = f"images/{split}{index // 2}_{index % 2}.png"
            Image.fromarray(render_test_line(text)).save(directory / image_name)
            rows.append(f"{image_name}\t{text if labeled else ''}\n")
        if rows:
            (directory / f"{split}.tsv").write_text("".join(rows), encoding="utf-8")
    return directory


def make_noise_batch(widths, seed=0, texts=None, **packing_options):
    """Pack uniform-noise images of the given `widths` into a batch with tokenized `texts`."""
    random = np.random.default_rng(seed)
    images = [random.integers(0, 256, (64, width), np.uint8) for width in widths]
    batch = pack_images(images, np.arange(len(widths)) + 1000 * seed, **packing_options)
    texts = texts or [f"line {index} " * (index + 1) for index in range(len(widths))]
    buckets_per_octave = packing_options.get("buckets_per_octave", 0)
    return replace(batch, texts=pack_texts(train_tokenizer(["line"], 300), texts, buckets_per_octave))


def make_small_objective(method, recipe="default", **overrides):
    """Return a small objective and its settings, without augmentation or contrast normalization.

    LayerScale is 1, so that an error in any residual branch is visible in the output.
    """
    base_overrides = SMALL_SETTINGS | {"augmentation": 0, "contrast": False, "encoder.layer_scale": 1.0}
    settings = resolve_pretraining_settings(OBJECTIVES[method], recipe, "tiny", False, base_overrides, overrides)
    torch.manual_seed(0)
    return OBJECTIVES[method](Encoder(settings.encoder), settings.objective, settings.augmentation), settings


def compute_mean_loss(objective, batch, warmup=1.0):
    total, term_count = objective(batch, torch.tensor(warmup))
    return total / term_count


def compute_relative_error(value, reference):
    return float((value.double() - reference.double()).norm() / reference.double().norm())


class EagerRecorder:
    """A fake recorder whose replay runs the computation eagerly on the current values of its inputs."""

    def run_warmup(self, computation):
        return computation()

    def capture_graph(self, computation):
        return computation
