from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from htrkit.core.bidi import convert_to_visual_order
from htrkit.data import draws
from htrkit.data.augment import augment
from htrkit.data.batch import pack_images, unpack_images
from htrkit.data.line_transform import LineTransform
from htrkit.data.preprocessing import add_background, normalize_contrast
from htrkit.data.tokenization import pack_texts, train_tokenizer
from htrkit.text.charset import ASCII_94, count_required_frames, fold_to_ascii
from tests.factories import make_noise_batch, render_test_line

widths_strategy = st.lists(st.integers(1, 90), min_size=1, max_size=5)


@given(widths_strategy, st.sampled_from([0, 2, 8]))
def test_packing_preserves_every_pixel(widths, buckets_per_octave):
    images = [np.random.default_rng(width).integers(0, 255, (64, width), np.uint8) for width in widths]
    batch = pack_images(images, np.arange(len(widths)), buckets_per_octave=buckets_per_octave)
    assert all(np.array_equal(*pair) for pair in zip(unpack_images(batch), images, strict=True))
    assert int((batch.strips < 255).sum()) == 64 * sum(widths)


def test_canvas_downscales_a_wide_line_without_cropping():
    image = np.full((64, 2048), 255, np.uint8)
    image[:, -40:] = 0
    batch = pack_images([image, image[:, :100]], np.arange(2), line_transform=LineTransform(canvas=True))
    assert batch.packing.lengths.tolist() == [256, 256]
    assert unpack_images(batch)[0][32, -10] == 0


@given(widths_strategy, st.integers(0, 99))
def test_preprocessing_and_augmentation_are_independent_of_the_batch(widths, seed):
    def transform_batch(batch):
        batch = replace(batch, synthetic=batch.keys % 2 == 0)
        return unpack_images(augment(normalize_contrast(add_background(batch)), 2.0, synthetic_too=True))

    batch = make_noise_batch(widths, seed, buckets_per_octave=2)
    for image, key, batched_image in zip(unpack_images(batch), batch.keys.numpy(), transform_batch(batch), strict=True):
        assert np.abs(transform_batch(pack_images([image], key[None]))[0].astype(int) - batched_image).max() <= 1


def test_augmentation_changes_real_lines_preserves_ink_and_skips_synthetic_lines():
    image = np.where(render_test_line("abcdeabcde") < 128, 0, 255).astype(np.uint8)
    batch = pack_images([image] * 40, np.arange(40), [False] * 39 + [True])
    *views, synthetic = unpack_images(augment(batch, 1.0))
    assert np.array_equal(synthetic, image)
    assert len({view.tobytes() for view in views}) == 39
    for view in views:
        assert 0.45 < (view < 128).sum() / (image < 128).sum() < 1.6
        assert (view[:, :30] < 128).any()
        assert (view[:, -30:] < 128).any()


def test_warp_keeps_both_ends_of_a_line_in_bounds():
    image = np.full((64, 800), 255, np.uint8)
    image[16:48, 4:12] = image[16:48, -12:-4] = 0
    for view in unpack_images(augment(pack_images([image] * 200, np.arange(200)), 1.0)):
        assert min((view[:, :400] < 128).sum(), (view[:, 400:] < 128).sum()) > 40


def test_contrast_normalization_equalizes_faint_lines_and_preserves_blank_lines():
    dark = render_test_line("abc")
    blank = np.random.default_rng(0).integers(200, 206, dark.shape, np.uint8)
    dark_output, faint_output, blank_output = unpack_images(
        normalize_contrast(pack_images([dark, dark // 2 + 100, blank], np.arange(3)))
    )
    assert np.array_equal(dark_output, faint_output)
    assert (dark_output.min(), dark_output.max()) == (0, 255)
    assert blank_output.min() > 230


def test_draws_are_uniform_and_uncorrelated_across_keys_counters_and_streams():
    keys, counters = torch.arange(20_000), torch.arange(2)[:, None]
    values = torch.cat(
        [draws.draw_uniform(keys + offset, stream, counters) for offset, stream in ((0, "a"), (0, "b"), (1, "a"))]
    )
    assert (values.mean(1) - 0.5).abs().max() < 0.01
    assert (values.var(1) - 1 / 12).abs().max() < 0.003
    assert (values.corrcoef() - torch.eye(6)).abs().max() < 0.03


@given(st.text())
def test_any_text_round_trips_through_the_tokenizer_and_folds_into_the_charset(text):
    tokenizer = train_tokenizer(["some text"], 300)
    assert tokenizer.decode((pack_texts(tokenizer, [text]).tokens[:-1] - 1).tolist()) == convert_to_visual_order(text)
    assert set(fold_to_ascii(text)) <= set(ASCII_94)


@pytest.mark.parametrize(("text", "expected"), [("Œuvre d’été", "OEuvre d'ete"), ("Straße ⁊ ſo", "Strasse so")])
def test_ascii_folding_replaces_or_drops_other_characters(text, expected):
    assert len(ASCII_94) == 94
    assert fold_to_ascii(text) == expected


def test_repeated_character_requires_a_blank_frame():
    assert count_required_frames("allée") == 6
