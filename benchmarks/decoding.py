"""Greedy decoding against `transformers`' generate at the same model size: python -m benchmarks.decoding --help"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import htrkit
from benchmarks.measure import synchronize_device
from htrkit.data.batch import make_packing, to_device
from htrkit.data.line_transform import count_strips
from htrkit.data.tokenization import END_TOKEN, encode_texts, train_tokenizer
from htrkit.models.language_model import LanguageModel
from htrkit.models.vlm_decoder import Prefix, ProjectorSettings, VlmDecoder
from htrkit.runtime.allocator import configure_allocator
from htrkit.runtime.context import create_execution_context
from htrkit.tasks.vlm_settings import resolve_language_model_settings


class LengthStoppingCriteria(transformers.StoppingCriteria):
    def __init__(self, lengths):
        self.lengths = lengths

    def __call__(self, tokens, scores, **_):
        return tokens.shape[1] >= self.lengths


def build_implementations(settings, tokenizer, prefix_lengths, token_counts, device):
    """Return two decoding functions with random weights. Each generates `token_counts[i]` tokens for line `i`."""
    decoder = VlmDecoder(1, ProjectorSettings(), LanguageModel(settings, tokenizer)).to(device)
    decoder.language.tokens.weight[END_TOKEN] = 0  # so that it is never the argmax
    config = transformers.Qwen3Config(  # like htrkit's block, it has QK-norm, RoPE and SwiGLU
        vocab_size=settings.vocabulary,
        hidden_size=settings.width,
        intermediate_size=settings.width * settings.mlp_ratio,
        num_hidden_layers=settings.depth,
        num_attention_heads=settings.heads,
        num_key_value_heads=settings.heads,
        head_dim=settings.width // settings.heads,
        tie_word_embeddings=True,
    )
    baseline = transformers.Qwen3ForCausalLM(config).to(device).eval()
    frames = torch.randn(sum(prefix_lengths), settings.width, device=device)
    padded_length = max(prefix_lengths) + 1
    mask = (torch.arange(padded_length) >= padded_length - 1 - torch.tensor(prefix_lengths)[:, None]).to(device)
    padded_frames = torch.randn(len(prefix_lengths), padded_length, settings.width, device=device)
    stopping_criteria = [LengthStoppingCriteria(torch.tensor(token_counts, device=device))]

    def decode_with_transformers():
        tokens = baseline.generate(
            inputs_embeds=padded_frames,
            attention_mask=mask.long(),
            do_sample=False,
            max_new_tokens=max(token_counts),
            pad_token_id=0,
            stopping_criteria=stopping_criteria,
        )
        assert tokens.shape[1] == max(token_counts)

    def decode_with_htrkit():
        sequences = decoder.generate_tokens(
            Prefix(frames, to_device(make_packing(prefix_lengths), frames.device)), token_counts
        )
        assert [len(tokens) for tokens, _ in sequences] == token_counts

    return {"generate": decode_with_transformers, "htrkit": decode_with_htrkit}


@torch.no_grad()
def run_benchmark(dataset, size, options, device):
    settings = resolve_language_model_settings(size).language
    indices = np.random.default_rng(0).permutation(dataset.get_split_indices("train", labeled_only=True))
    tokenizer = train_tokenizer(dataset.read_strings("text", indices[options.lines :][:5000]), settings.vocabulary)
    texts = dataset.read_strings("text", indices[: options.lines])
    token_counts = list(map(len, encode_texts(tokenizer, texts)))
    prefix_variants = {
        "frame per byte": [len(text.encode()) for text in texts],
        "every frame": count_strips(dataset.widths[indices[: options.lines]].astype(int)).tolist(),
    }
    for variant, prefix_lengths in prefix_variants.items():
        implementations = build_implementations(settings, tokenizer, prefix_lengths, token_counts, device)
        best_rates = dict.fromkeys(implementations, 0)
        for _ in range(options.repeats or (9 if size == "tiny" else 2)):
            for name, decode_lines in implementations.items():
                start_time = time.perf_counter()
                decode_lines()
                synchronize_device(device)
                best_rates[name] = max(best_rates[name], sum(token_counts) / (time.perf_counter() - start_time))
        cells = "  ".join(f"{name} {rate:8,.1f}" for name, rate in best_rates.items())
        print(f"{size:6}{variant:16}{cells}  {best_rates['htrkit'] / best_rates['generate']:.2f}×", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("--data", help="a dataset; by default, rendered lines")
    parser.add_argument("--sizes", nargs="+", default=["tiny", "small", "base"])
    parser.add_argument("--lines", type=int, default=32)
    parser.add_argument("--repeats", type=int, help="number of repetitions; the fastest is reported")
    options, context = parser.parse_args(), create_execution_context(precision="fp32")
    configure_allocator()  # as the CLI does
    print(f"{context}; tokens per second for {options.lines} lines, by size and prefix")
    with tempfile.TemporaryDirectory() as temporary_directory:
        dataset_path = options.data or htrkit.render("fr", lines=2000, output=Path(temporary_directory, "lines")).path
        for size in options.sizes:
            run_benchmark(htrkit.Dataset(dataset_path), size, options, context.device)


if __name__ == "__main__":
    main()
