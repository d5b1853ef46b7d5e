from functools import partial

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from htrkit.core.bidi import has_right_to_left
from htrkit.data.batch import make_packing
from htrkit.data.tokenization import END_TOKEN, decode_tokens, encode_texts, pack_tokens, train_tokenizer
from htrkit.models import vlm_decoder
from htrkit.models.kv_cache import GraphKeyValueCache, validate_graph_cache
from htrkit.models.language_model import LanguageModel, LanguageModelSettings, shift_tokens_right
from htrkit.models.vlm_decoder import Prefix, ProjectorSettings, VlmDecoder
from htrkit.tasks.vlm_settings import resolve_align_settings, resolve_language_model_settings
from tests.factories import EagerRecorder, make_noise_batch

TOKENIZER = train_tokenizer(["le chat, les chats"] * 3, 270)


def make_small_decoder(**projector):
    torch.manual_seed(0)
    language = LanguageModel(LanguageModelSettings(2, 64, 2, layer_scale=1.0, vocabulary=270), TOKENIZER)
    for parameter in language.transformer.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)  # distinct gains and non-uniform attention
    return VlmDecoder(8, ProjectorSettings(hidden=16, **projector), language).requires_grad_(False)


# Bidirectional reordering is not invertible for arbitrary mixtures of directions and control characters.
@given(st.text().filter(lambda text: "\ufffd" not in text and not has_right_to_left(text)))
@example("\u05d0\u05d1 12 (\u05d2\u05d3)")
def test_tokenization_round_trips_any_text(text):
    ((*tokens, end),) = encode_texts(TOKENIZER, [text])
    assert (decode_tokens(TOKENIZER, tokens), end, END_TOKEN in tokens) == (text, END_TOKEN, False)


@pytest.mark.parametrize("constant_shapes", [False, True])
def test_cached_decoding_equals_uncached(constant_shapes, monkeypatch):
    if constant_shapes:
        monkeypatch.setattr(vlm_decoder, "prefill_cache", partial(GraphKeyValueCache, recorder=EagerRecorder()))
    decoder, lengths, max_lengths = make_small_decoder(), [5, 0, 300, 17, 1, 9], [3, 12, 7, 30, 1, 30]
    decoder.language.tokens.weight[END_TOKEN] *= 3  # so that some lines emit the end token
    frames = torch.randn(sum(lengths), 64)
    decoded = decoder.generate_tokens(Prefix(frames, make_packing(lengths)), max_lengths)
    for line, max_length, (tokens, score) in zip(frames.split(lengths), max_lengths, decoded, strict=True):
        generated, expected_score = [END_TOKEN], 0.0
        while len(generated) <= max_length and END_TOKEN not in generated[1:]:
            states = decoder.compute_states(
                Prefix(line, make_packing([len(line)])), torch.tensor(generated), make_packing([len(generated)])
            )
            log_prob, token = decoder.language.compute_logits(states[-1]).log_softmax(0).max(0)
            generated, expected_score = [*generated, int(token)], expected_score + float(log_prob)
        expected_score = expected_score if generated[-1] == END_TOKEN else -torch.inf
        assert (tokens, score) == (
            [token for token in generated if token != END_TOKEN],
            pytest.approx(expected_score, abs=1e-3),
        )
    assert {len(tokens) == max_length for (tokens, _), max_length in zip(decoded, max_lengths, strict=True)} == {
        True,
        False,
    }


@pytest.mark.parametrize("projector", [{}, {"reach": 2, "stride": 3}, {"reach": 2, "stride": 0, "ctc": 1.0}])
def test_token_attends_only_to_its_own_line_and_earlier_tokens(projector):
    decoder, texts = make_small_decoder(**projector), pack_tokens([[5, 6, 7, END_TOKEN], [8, 9, 10, 11, END_TOKEN]], 2)
    packing, features = make_packing([9, 14], 2), torch.randn(24, 8)

    def compute_states(features, tokens):
        return decoder.compute_states(decoder.build_prefix(features, packing)[0], tokens, texts.packing, 2)[:9]

    tokens = shift_tokens_right(texts)
    assert tokens[:9].tolist() == [END_TOKEN, 5, 6, 7, END_TOKEN, 8, 9, 10, 11]
    original_states, modified_features, modified_tokens = (
        compute_states(features, tokens),
        features.clone(),
        tokens.clone(),
    )
    modified_features[:9], modified_tokens[6] = torch.randn(9, 8), 99
    assert ((compute_states(modified_features, tokens) - original_states).abs().amax(1) > 1e-4).tolist() == [
        True
    ] * 4 + [False] * 5
    assert ((compute_states(features, modified_tokens) - original_states).abs().amax(1) > 1e-4).tolist() == [
        False
    ] * 6 + [True] * 3


def test_decoding_length_is_limited_by_the_line_width():
    decoder, batch = make_small_decoder(), make_noise_batch([8, 61])
    decoder.language.transformer.blocks[-1].after_mlp.weight.zero_()
    decoder.language.transformer.blocks[-1].after_mlp.bias.copy_(
        decoder.language.tokens.weight[encode_texts(TOKENIZER, ["x"])[0][0]]
    )
    assert decoder.predict_lines(torch.randn(18, 8), batch) == [("xx", 0), ("x" * 16, 0)]


def test_base_sizes_match_the_paper_parameter_counts():
    settings = resolve_language_model_settings("base").language
    with torch.device("meta"):
        decoder = VlmDecoder(
            768, resolve_align_settings("paper", "base", 1024).projector, LanguageModel(settings, TOKENIZER)
        )
    language_count, projector_count = (
        sum(parameter.numel() for parameter in module.parameters()) for module in (decoder.language, decoder.projector)
    )
    assert language_count + settings.vocabulary * settings.width == pytest.approx(
        218e6, rel=0.005
    )  # the paper counts the embedding twice
    assert projector_count == pytest.approx(7.3e6, rel=0.01)


def test_validation_detects_a_decoding_graph_that_does_not_advance():
    class StaleRecorder(EagerRecorder):
        def capture_graph(self, computation):
            logits = computation()
            return lambda: logits

    arguments = make_small_decoder().language, torch.randn(7, 64), make_packing([5, 2])
    assert validate_graph_cache(*arguments, EagerRecorder()) is None
    assert "differ" in validate_graph_cache(*arguments, StaleRecorder())


@pytest.mark.parametrize("projector", [{}, {"stride": 3}, {"stride": 0, "ctc": 1.0}])
def test_a_prefix_of_bounded_size_gives_the_same_states(projector):
    decoder, texts = make_small_decoder(**projector), pack_tokens([[5, 6, END_TOKEN], [8, 9, 10, END_TOKEN]], 1)
    packing, features = make_packing([10, 13], 2), torch.randn(24, 8)
    exact, bounded = (
        decoder.compute_states(decoder.build_prefix(features, packing, capacity)[0], texts.tokens, texts.packing)[:7]
        for capacity in (None, decoder.bound_prefix_rows(packing, byte_count=20))
    )
    assert torch.allclose(bounded, exact, atol=1e-5)
