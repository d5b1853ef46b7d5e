import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from htrkit.data.batch import make_packing, pack_images, unpack_images
from htrkit.models.ctc_head import CtcHead, decode_best_paths
from htrkit.models.encoder import SIZES, Encoder
from tests.factories import compute_relative_error, make_noise_batch, make_small_objective


@pytest.mark.parametrize(("size", "millions"), [("base", 113.55), ("large", 403)])
def test_encoder_parameter_count_matches_the_paper(size, millions):
    with torch.device("meta"):
        parameter_count = sum(parameter.numel() for parameter in Encoder(SIZES[size]).parameters())
    assert parameter_count / 1e6 == pytest.approx(millions, rel=0.005)


@given(st.lists(st.integers(1, 120), min_size=1, max_size=4))
@torch.no_grad()
def test_line_features_are_independent_of_the_batch(widths):
    encoder = make_small_objective("mae", contrast=True)[0].encoder
    batch = make_noise_batch(widths, buckets_per_octave=2)
    batched_features = encoder.preprocess_and_encode(batch).tensor_split(batch.packing.offsets[1:].tolist())
    for image, features in zip(unpack_images(batch), batched_features, strict=False):
        assert (
            compute_relative_error(
                features, encoder.preprocess_and_encode(pack_images([image], batch.keys[:1].numpy()))
            )
            < 1e-5
        )


def test_bilstm_head_equals_torch_bidirectional_lstm():
    torch.manual_seed(0)
    head, reference = CtcHead(6, 5, "ab"), torch.nn.LSTM(6, 5, bidirectional=True)
    directions = zip(("", "_reverse"), head.directions, strict=True)
    reference.load_state_dict(
        {name + suffix: value for suffix, lstm in directions for name, value in lstm.state_dict().items()}
    )
    features, lengths = torch.randn(16, 6), [9, 1, 4]
    logits = head(features, make_packing(lengths, 1))
    for actual, line in zip(logits[:14].split(lengths), features[:14].split(lengths), strict=True):
        assert torch.allclose(actual, head.output(reference(line)[0]), atol=1e-6)


def test_greedy_decoding_drops_repeats_blanks_and_padding():
    head = CtcHead(3, 0, "ab")
    head.output.load_state_dict({"weight": torch.eye(3), "bias": torch.zeros(3)})
    frames, packing = torch.eye(3)[torch.tensor([0, 0, 2, 0, 1, 2, 2, 1])], make_packing([5, 2], 1)
    assert list(map(head.decode_symbols, decode_best_paths(head(frames, packing), packing))) == ["aab", ""]
