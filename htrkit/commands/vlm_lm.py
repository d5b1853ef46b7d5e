"""`htrkit vlm lm`: train a tokenizer and a causal language model on text."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean
from typing import Unpack

import torch
from tokenizers import Tokenizer

from htrkit.core.console import log_message
from htrkit.core.errors import UserError, require_choice
from htrkit.core.filesystem import write_text
from htrkit.core.paths import Paths, to_paths
from htrkit.core.serialization import read_json
from htrkit.data.batch import to_device
from htrkit.data.token_store import TextCorpus, TokenStore, build_token_store, open_text_corpus
from htrkit.data.tokenization import train_tokenizer
from htrkit.models.encoder import SIZES
from htrkit.models.language_model import LanguageModel
from htrkit.models.serialization import save_language_model
from htrkit.runtime.context import ExecutionContext
from htrkit.runtime.seeding import seed_torch
from htrkit.storage.results import LanguageResult
from htrkit.storage.run_directory import TOKENIZER_FILE, TOKENS_DIRECTORY, WEIGHTS_FILE, RunDirectory
from htrkit.tasks.options import TrainingKeywords, TrainingOptions
from htrkit.tasks.run_lifecycle import RunSpec, create_context, execute_run
from htrkit.tasks.vlm_settings import resolve_language_model_settings
from htrkit.training.checkpointing import CheckpointManager, TrainingState
from htrkit.training.loop import TrainingSpec, run_training
from htrkit.training.validation import count_parameters, is_validation_due

_VALIDATION_COUNT = 4
_MIN_TOKENS_PER_LANGUAGE = 100_000  # so that the held-out set is not empty
_TOKENIZATION_SECONDS_PER_MINUTE = 6  # limits tokenization to 10% of --minutes


def vlm_lm(text: Paths, *, size: str | None = None, **training: Unpack[TrainingKeywords]) -> LanguageResult:
    """Train on books or plain text, optionally compressed, sampling languages equally. Calling it again resumes."""
    options = TrainingOptions(**training)
    context = create_context(options).require_single_process("a language model")
    size = size or context.default_size
    require_choice("size", size, SIZES)
    settings = resolve_language_model_settings(size, *options.read_overrides())
    corpus = open_text_corpus(to_paths(text))
    budget = options.resolve_budget(settings.default_steps)
    batch_size, context_length = settings.optimiser.batch, settings.language.context
    origin = {"size": size, "recipe": options.recipe, "seed": options.seed}
    run_spec = RunSpec(
        options.resolve_run_directory("lm", size, "+".join(corpus.files), corpus.fingerprint[:6]),
        settings={"command": "lm", **origin, "text": corpus.fingerprint, "budget": asdict(budget), **asdict(settings)},
        inputs={"text": to_paths(text)},
        metadata=origin,
        force=options.force,
        temporary_names=(TOKENS_DIRECTORY,),
    )

    def train_language_model(run: RunDirectory, _: LanguageResult) -> LanguageResult:
        log_message(f"Training a {size} language model on {', '.join(corpus.files)}, for {budget}")
        context.log_summary()
        tokenizer = _load_or_train_tokenizer(run.path / TOKENIZER_FILE, corpus, settings.language.vocabulary)
        required_tokens = (budget.steps or math.inf) * batch_size * context_length / len(corpus.files)
        max_tokens = int(min(max(required_tokens, _MIN_TOKENS_PER_LANGUAGE), settings.most_tokens))
        timeout = _TOKENIZATION_SECONDS_PER_MINUTE * (budget.minutes or math.inf)
        store = build_token_store(corpus, tokenizer, run.path / TOKENS_DIRECTORY, max_tokens, context_length, timeout)
        with seed_torch(options.seed):
            model = LanguageModel(settings.language, tokenizer)

        def run_validation(state: TrainingState) -> dict[str, float]:
            if not is_validation_due(state, _VALIDATION_COUNT):
                return {}
            perplexities = {
                language: _compute_perplexity(model, store, language, batch_size, context)
                for language in store.held_out
            }
            perplexity = geometric_mean(perplexities.values())
            if perplexity <= state.notes.get("perplexity", math.inf):
                state.notes.update(perplexity=perplexity, perplexities=perplexities)
                save_language_model(run.path / WEIGHTS_FILE, model, origin | {"steps": state.step})
            return {"perplexity": perplexity}

        spec = TrainingSpec(
            "lm",
            model,
            lambda step: [store.sample_batch(step, batch_size, options.seed)],
            on_log=run_validation,
            graph_key=f"lm {settings}",
        )
        state = run_training(spec, settings.optimiser, budget, context, CheckpointManager(run, "lm"))
        token_counts = {language: len(tokens) for language, tokens in store.train.items()}
        store.train.clear()  # Windows cannot delete a memory-mapped file
        return LanguageResult(
            run.path,
            steps=state.step,
            tokens_seen=state.step * batch_size * context_length,
            tokens_per_second=state.steps_per_second * batch_size * context_length,
            tokens=token_counts,
            vocabulary=tokenizer.get_vocab_size() + 1,
            perplexity=state.notes["perplexity"],
            perplexities=state.notes["perplexities"],
            parameters=count_parameters(language=model),
            skipped=corpus.list_skipped(),
        )

    return execute_run(run_spec, LanguageResult, train_language_model)


def _load_or_train_tokenizer(path: Path, corpus: TextCorpus, vocabulary_size: int) -> Tokenizer:
    if not path.exists():
        write_text(path, train_tokenizer(corpus.sample_passages(), vocabulary_size).to_str())
    tokenizer = Tokenizer.from_str(json.dumps(read_json(path)))
    if tokenizer.get_vocab_size() >= vocabulary_size:
        raise UserError(f"{path}: exceeds the vocabulary size {vocabulary_size:,}; run the command again with --force")
    return tokenizer


@torch.no_grad()
def _compute_perplexity(
    model: LanguageModel, store: TokenStore, language: str, batch_size: int, context: ExecutionContext
) -> float:
    with context.autocast():
        batches = store.iterate_held_out_batches(language, batch_size)
        losses = [model(to_device(batch, context.device)) for batch in batches]
    return math.exp(sum(float(loss.total) for loss in losses) / sum(int(loss.terms) for loss in losses))
