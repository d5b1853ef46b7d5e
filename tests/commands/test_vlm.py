"""Tests of `htrkit vlm lm`, `align`, `tune` and `baseline`."""

import lzma
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import htrkit
from htrkit.data.token_store import build_token_store, open_text_corpus
from htrkit.data.tokenization import decode_tokens, train_tokenizer
from htrkit.models.encoder import Encoder
from htrkit.models.serialization import read_weights
from htrkit.runtime.context import create_execution_context
from htrkit.storage.run_directory import RunDirectory
from htrkit.tasks.initialization import load_initial_model
from htrkit.training.checkpointing import CheckpointManager
from tests.factories import ALPHABET, render_test_line, write_line_source

SMALL_LM_SETTINGS = {"depth": 2, "width": 32, "heads": 1, "context": 32}
FAST_SETTINGS = {"batch": 4, "checks": 1}


def generate_text(letters, paragraph_count, seed=0):
    rng = np.random.default_rng(seed)
    words = ["".join(rng.choice(list(letters), 5)) for _ in range(9)]
    return "\n\n".join(" ".join(rng.choice(words, 12)) for _ in range(paragraph_count))


@pytest.fixture(scope="module")
def corpus_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("books")
    (directory / "fr.txt.xz").write_bytes(lzma.compress(generate_text(ALPHABET, 1000).encode()))
    (directory / "de.txt").write_text(generate_text("uvwxyz", 100), encoding="utf-8")
    (directory / "it.txt").write_bytes("perché".encode("latin-1"))
    return directory


@pytest.fixture(scope="module")
def lm_result(corpus_directory, tmp_path_factory):
    return htrkit.vlm_lm(
        corpus_directory,
        size="tiny",
        steps=150,
        settings=SMALL_LM_SETTINGS,
        output=tmp_path_factory.mktemp("lm") / "lm",
    )


@pytest.fixture(scope="module")
def aligned_run(lm_result, encoder_run, dataset_directory, tmp_path_factory):
    output = tmp_path_factory.mktemp("aligned") / "run"
    return htrkit.vlm_align(
        encoder_run, dataset_directory, lm=lm_result.path, steps=100, settings={"batch": 8}, output=output
    ).path


@pytest.fixture(scope="module")
def synthetic_dataset(tmp_path_factory):
    return htrkit.render("fr", lines=40, workers=1, output=tmp_path_factory.mktemp("rendered") / "lines").path


@pytest.fixture(scope="module", params=["learned positions", "sinusoids"])
def trocr_checkpoint(tmp_path_factory, request):
    """A tiny TrOCR checkpoint in the Hugging Face Hub format."""
    import transformers

    directory = tmp_path_factory.mktemp("trocr")
    symbols = ["<s>", "<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special_tokens = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens).save_pretrained(directory)
    torch.manual_seed(0)
    encoder_config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=16, image_size=32
    )
    decoder_config = transformers.TrOCRConfig(
        vocab_size=len(symbols),
        d_model=24,
        decoder_layers=1,
        decoder_attention_heads=1,
        decoder_ffn_dim=16,
        init_std=0.5,
        use_learned_position_embeddings=request.param != "sinusoids",
    )
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder_config, decoder_config)
    transformers.VisionEncoderDecoderModel(config).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}')
    return directory


def find_changed_modules(before, after):
    """Return the modules whose tensors differ, asserting that every weight matrix of such a module differs."""
    changed_names = {name for name in before if not torch.equal(before[name], after[name])}
    prefixes = tuple(
        prefix
        for prefix in ("encoder.", "decoder.projector.", "decoder.language.")
        if any(name.startswith(prefix) for name in changed_names)
    )
    assert all(name in changed_names for name in before if name.startswith(prefixes) and before[name].ndim > 1)
    return {prefix.split(".")[-2] for prefix in prefixes}


def test_language_model_converges_and_reports_skipped_files(lm_result, run_cli):
    assert set(lm_result.perplexities) == {"de", "fr"}
    assert 1 < lm_result.perplexity < 6
    assert [("it.txt" in item.source, "UTF-8" in item.reason) for item in lm_result.skipped] == [(True, True)]
    assert "perplexity" in run_cli("inspect", lm_result.path).stdout
    assert "Language models" in run_cli("report", lm_result.path).stdout


def test_languages_are_interleaved_and_held_out_passages_are_excluded_from_training(corpus_directory, tmp_path):
    tokenizer = train_tokenizer([], 257)
    store = build_token_store(open_text_corpus([corpus_directory]), tokenizer, tmp_path, 10**6, 16)
    windows = [
        decode_tokens(tokenizer, line)
        for line in store.sample_batch(3, 8, seed=0).tokens.view(8, -1).tolist()
        if 0 not in line
    ]
    assert {bool(set(window) & set("uvwxyz")) for window in windows} == {True, False}
    for language, tokens in store.train.items():
        train_passages, held_out_passages = (
            set(bytes(array.astype(np.uint8)).split(b"\0")) - {b""} for array in (tokens, store.held_out[language])
        )
        assert held_out_passages and not held_out_passages & train_passages


def test_file_title_is_not_parsed_as_a_language_code(tmp_path):
    for name in ("fr/la_peste.txt", "fr/le_rouge.txt", "pt.txt", "zh-Hans.txt", "my_books/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    counts = {language: len(files) for language, files in open_text_corpus([tmp_path]).files.items()}
    assert counts == {"fr": 2, "pt": 1, "zh-Hans": 1, "other": 1}


def test_tokenization_stops_at_the_token_limit(tmp_path):
    (tmp_path / "fr.txt").write_text(generate_text(ALPHABET, 5000), encoding="utf-8")
    store = build_token_store(open_text_corpus([tmp_path]), train_tokenizer([], 257), tmp_path / "tokens", 1000, 16)
    assert 1000 <= len(store.train["fr"]) < (tmp_path / "fr.txt").stat().st_size / 4


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("control", [False, True])
def test_each_stage_updates_exactly_its_trainable_modules(recipe, control, lm_result, encoder_run, tmp_path):
    dataset_directory = htrkit.import_lines(
        write_line_source(tmp_path / "source", 4, 1, 1), output=tmp_path / "lines"
    ).path
    options = {"recipe": recipe, "steps": 2, "settings": {"batch": 2, "checks": 1}}
    encoder = "random" if control else encoder_run
    zero_lr_options = options | {"settings": options["settings"] | {"lr": 0}}
    initial_run = htrkit.vlm_align(
        encoder, dataset_directory, lm=lm_result.path, **zero_lr_options, output=tmp_path / "0"
    ).path
    runs = [
        initial_run,
        htrkit.vlm_align(encoder, dataset_directory, lm=lm_result.path, **options, output=tmp_path / "1").path,
    ]
    for unfreeze in (False, True):
        runs.append(
            htrkit.vlm_tune(
                runs[-1], dataset_directory, unfreeze=unfreeze, **options, output=tmp_path / str(len(runs))
            ).path
        )
    initial, stage_1, stage_2, stage_3 = (read_weights(run).tensors for run in runs)
    expected_tensors = load_initial_model(encoder, "tiny", recipe, 0, create_execution_context()).encoder.state_dict(
        prefix="encoder."
    )
    expected_tensors |= (
        read_weights(lm_result.path, "language").load_language_model().state_dict(prefix="decoder.language.")
    )
    assert all(torch.equal(initial[name], tensor) for name, tensor in expected_tensors.items())
    always_trained = {"projector", "encoder"} if control else {"projector"}
    assert find_changed_modules(initial, stage_1) == always_trained
    assert find_changed_modules(stage_1, stage_2) == always_trained | {"language"}
    assert find_changed_modules(stage_2, stage_3) == {"encoder", "projector", "language"}


def test_stage_three_uses_the_three_learning_rates_of_the_paper(aligned_run, dataset_directory, tmp_path):
    tuned = htrkit.vlm_tune(aligned_run, dataset_directory, steps=1, settings=FAST_SETTINGS, output=tmp_path / "2").path
    settings = FAST_SETTINGS | {"weight_decay": 0, "warmup": 0, "final_lr": 1}
    unfrozen = htrkit.vlm_tune(
        tuned, dataset_directory, unfreeze=True, recipe="paper", steps=1, settings=settings, output=tmp_path / "3"
    )
    before, after = read_weights(tuned).tensors, read_weights(unfrozen.path).tensors
    learning_rates = {"encoder.projection": 2.5e-7, "decoder.language.tokens": 2e-6, "decoder.projector.0": 5e-6}
    for name, lr in learning_rates.items():  # Adam's first step changes each weight by its learning rate
        assert float((after[f"{name}.weight"] - before[f"{name}.weight"]).abs().max()) == pytest.approx(lr, rel=0.05)


def test_vlm_converges_on_cached_features_and_supports_the_recognizer_interface(
    aligned_run, dataset_directory, run_cli, monkeypatch
):
    encoded_keys, encode = [], Encoder.preprocess_and_encode
    monkeypatch.setattr(
        Encoder,
        "preprocess_and_encode",
        lambda self, batch: encoded_keys.extend(batch.keys.tolist()) or encode(self, batch),
    )
    tuned = run_cli(
        "vlm", "tune", aligned_run, dataset_directory, "--steps=400", "--set=checks=1", "--set=lr=0.01", "--json"
    ).json()
    assert len(encoded_keys) == len(set(encoded_keys)) == 48 + 8 + 16
    assert tuned["results"][0]["cer"] < 25
    assert (
        run_cli("evaluate", tuned["path"], dataset_directory, "--json").json()["results"][0]["cer"]
        == tuned["results"][0]["cer"]
    )
    assert "decoder" in run_cli("inspect", tuned["path"]).stdout
    assert "Recognisers" in run_cli("report").stdout
    model, images = (
        htrkit.load(tuned["path"]),
        [render_test_line("abc"), np.full((64, 200), 230, np.uint8), render_test_line("dédacb")],
    )
    batch_predictions = list(model.read(images))
    assert batch_predictions[1] == ("", 1.0)
    for image, prediction in zip(images, batch_predictions, strict=True):
        assert list(model.read(image)) == [(prediction.text, pytest.approx(prediction.confidence, abs=1e-4))]


def test_interrupted_stage_resumes_to_the_same_weights(aligned_run, dataset_directory, tmp_path, monkeypatch):
    options = {"steps": 6, "settings": FAST_SETTINGS | {"augmentation": 1}, "precision": "fp32"}
    expected = htrkit.vlm_tune(aligned_run, dataset_directory, **options, output=tmp_path / "uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        save = CheckpointManager.save_checkpoint
        patch.setattr(
            CheckpointManager, "save_checkpoint", lambda self, tensors, state: save(self, tensors, state) or 1 / 0
        )
        patch.setattr("htrkit.training.loop._MAX_CHECKPOINT_BYTES_PER_SECOND", 1e15)
        htrkit.vlm_tune(aligned_run, dataset_directory, **options, output=tmp_path / "interrupted")
    resumed = htrkit.vlm_tune(aligned_run, dataset_directory, **options, output=tmp_path / "interrupted")
    assert read_weights(resumed.path).fingerprint == read_weights(expected.path).fingerprint


def test_transcription_exceeding_the_context_or_the_frame_count_is_skipped(aligned_run, tmp_path):
    source = write_line_source(tmp_path / "source", 4, 1, 1)
    with (source / "train.tsv").open("a", encoding="utf-8") as tsv_file:
        for name, text in {"fits": "a" * 31, "long": "a" * 30 + "é", "narrow": "ééééé"}.items():
            Image.fromarray(render_test_line("ab" if name == "narrow" else text)).save(source / f"{name}.png")
            tsv_file.write(f"{name}.png\t{text}\n")
    data = htrkit.import_lines(source, output=tmp_path / "data").path
    result = htrkit.vlm_tune(aligned_run, data, steps=1, settings=FAST_SETTINGS, output=tmp_path / "run")
    assert [item.source for item in result.skipped] == ["long", "narrow"]


def test_stage_out_of_order_reports_the_required_command(
    lm_result, aligned_run, encoder_run, dataset_directory, run_cli
):
    for arguments, expected_hint in {
        ("tune", encoder_run, dataset_directory): "htrkit vlm align",
        ("tune", lm_result.path, dataset_directory): "htrkit vlm align",
        ("tune", aligned_run, dataset_directory, "--unfreeze"): "htrkit vlm tune",
        ("align", encoder_run, dataset_directory, "--lm", encoder_run): "htrkit vlm lm",
        ("baseline", "dtrocr", dataset_directory, "--init", aligned_run): "htrkit vlm baseline dtrocr",
        ("baseline", "trocr", dataset_directory, "--checkpoint", dataset_directory): "hf download",
    }.items():
        process = run_cli("vlm", *arguments)
        assert (process.exit_code, expected_hint in process.stderr) == (2, True), process.stderr


def test_missing_optional_dependency_is_reported(dataset_directory, run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    process = run_cli("vlm", "baseline", "trocr", dataset_directory)
    assert (process.exit_code, "pip install '.[trocr]'" in process.stderr) == (2, True)
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(__version__="5.9.0"))
    process = run_cli("vlm", "baseline", "trocr", dataset_directory)
    assert (process.exit_code, "5.9.0 is installed" in process.stderr) == (2, True)


@pytest.mark.parametrize(
    ("model", "recipe", "settings"),
    [
        ("dtrocr", "default", SMALL_LM_SETTINGS | {"context": 128}),
        ("dtrocr", "paper", SMALL_LM_SETTINGS | {"context": 128}),
        ("crnn", "default", {"channels": 8}),
    ],
)
def test_baseline_trains_on_synthetic_lines_and_then_on_real_lines(
    model, recipe, settings, synthetic_dataset, dataset_directory, tmp_path
):
    options = {"steps": 5, "recipe": recipe, "settings": FAST_SETTINGS | settings, "output": tmp_path / "run"}
    result = htrkit.vlm_baseline(model, [dataset_directory, synthetic_dataset], **options)
    synthetic_result = htrkit.inspect(tmp_path / "run-synthetic")
    assert [(run.results[0].steps, run.results[0].labels) for run in (synthetic_result, result)] == [(1, 36), (4, 48)]
    assert htrkit.vlm_baseline(model, [dataset_directory, synthetic_dataset], **options) == result
    modification_time = (synthetic_result.path / "weights.safetensors").stat().st_mtime_ns
    htrkit.vlm_baseline(model, [dataset_directory, synthetic_dataset], **options, labels=9, force=True)
    assert (synthetic_result.path / "weights.safetensors").stat().st_mtime_ns == modification_time
    assert len(htrkit.load(result.path).transcribe(render_test_line("abc"))) == 1


def test_trocr_matches_transformers_and_converges(trocr_checkpoint, dataset_directory, tmp_path):
    import transformers

    options = {"checkpoint": trocr_checkpoint, "precision": "fp32"}
    untrained = htrkit.vlm_baseline(
        "trocr", dataset_directory, **options, steps=1, settings=FAST_SETTINGS | {"lr": 0}, output=tmp_path / "a"
    )
    images = [render_test_line(text) for text in ("a", "abcdé", "cab")]
    loaded = transformers.VisionEncoderDecoderModel.from_pretrained(trocr_checkpoint)
    model = transformers.VisionEncoderDecoderModel(
        loaded.config
    ).eval()  # from_pretrained does not initialize the sinusoidal embeddings
    model.load_state_dict(loaded.state_dict())
    tokenizer = transformers.AutoTokenizer.from_pretrained(trocr_checkpoint)
    for image, text in zip(images, htrkit.load(untrained.path).transcribe(images), strict=True):
        resized = np.array(Image.fromarray(image.astype(np.float32)).resize((32, 32), Image.Resampling.BILINEAR))
        pixels = torch.from_numpy(resized / 127.5 - 1).expand(1, 3, -1, -1)
        tokens = model.generate(pixels, max_new_tokens=-(-image.shape[1] // 4), decoder_start_token_id=2)[0]
        assert text == " ".join(tokenizer.decode(tokens, skip_special_tokens=True).replace("\ufffd", "").split())
    trained = htrkit.vlm_baseline(
        "trocr",
        dataset_directory,
        init=untrained.path,
        steps=60,
        settings=FAST_SETTINGS | {"lr": 0.02},
        output=tmp_path / "b",
    )
    losses = [row["loss"] for row in RunDirectory(trained.path).read_rows("metrics.jsonl")]
    assert np.mean(losses[-10:]) < losses[0] / 3
