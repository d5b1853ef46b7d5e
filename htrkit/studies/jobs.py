"""Expand a study config into htrkit commands, in dependency order.

The name of a job's output directory contains a hash of its arguments and inputs. A changed setting therefore gives new
directories only to the jobs that depend on it, studies share identical jobs, and no output is overwritten.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from htrkit.core.paths import DATA_ROOT, RUNS_ROOT, make_file_name
from htrkit.core.plugins import compute_source_checksum
from htrkit.core.serialization import flatten_mapping
from htrkit.models.encoder import EncoderSettings
from htrkit.models.external_encoder import ExternalEncoderSettings
from htrkit.objectives import OBJECTIVES, resolve_objective
from htrkit.studies.ablations import PretrainingVariant, expand_methods
from htrkit.studies.config import RenderConfig, StudyConfig, TrainingConfig
from htrkit.tasks.initialization import format_random_source

_DEFAULT_TRAINING_CONFIG = TrainingConfig()


@dataclass(frozen=True)
class JobInput:
    path: Path
    key: str  # changes with the content; independent of the seed


@dataclass(frozen=True)
class ModelInput:
    """An objective or an encoder from outside the package."""

    reference: str
    key: str  # changes with the code or the weights; an encoder's fingerprint
    encoder_settings: ExternalEncoderSettings | None = None


@dataclass(frozen=True, eq=False)
class Job:
    name: str
    stage: str
    variant: str  # the objective, baseline model or PCA basis; empty if the stage has none
    dataset_name: str  # the study's name for the training data; empty for all real datasets
    arguments: Sequence["Argument"]
    output_directory: Path
    key: str
    training_config: TrainingConfig = _DEFAULT_TRAINING_CONFIG
    encoder_jobs: Sequence["Job"] = ()  # optional dependencies: the R²-gap is measured for those that succeed
    external_encoders: Sequence[ModelInput] = ()  # their R²-gap is measured too
    pretraining: PretrainingVariant | None = None  # the architecture, for a pretraining or a random control

    @property
    def dependencies(self) -> list["Job"]:
        return [argument for argument in self.arguments if isinstance(argument, Job)]

    @property
    def encoder_settings(self) -> EncoderSettings | ExternalEncoderSettings | None:
        """The architecture of the encoder that the job trains or inherits, if it has one."""
        if self.pretraining:
            return self.pretraining.encoder_settings
        sources = (argument for argument in self.arguments if isinstance(argument, Job | ModelInput))
        return next(filter(None, (source.encoder_settings for source in sources)), None)

    @property
    def is_training(self) -> bool:
        return self.stage not in ("render", "export", "import")

    def build_command(self) -> list[str]:
        """Return the command-line arguments, without the program name."""
        encoders: list[Argument] = [*self.encoder_jobs, *self.external_encoders]
        encoder_flags = (f"--encoder={_format_argument(encoder)}" for encoder in encoders)
        return [*map(_format_argument, self.arguments), *encoder_flags, "-o", str(self.output_directory)]


Argument = str | JobInput | ModelInput | Job


def _format_argument(argument: Argument) -> str:
    if isinstance(argument, Job):
        return str(argument.output_directory)
    if isinstance(argument, ModelInput):
        return argument.reference
    return str(argument.path) if isinstance(argument, JobInput) else argument


def expand_jobs(
    config: StudyConfig,
    dataset_inputs: dict[str, JobInput],
    file_inputs: dict[str | None, JobInput],
    external_encoders: list[ModelInput],
) -> list[Job]:
    """Return the jobs in dependency order. The inputs come from `htrkit.studies.inputs`."""
    builder = _JobGraphBuilder(config, file_inputs, expand_methods(config), external_encoders)
    real_datasets = {
        name: builder.add_rendered_dataset(name, source) if isinstance(source, RenderConfig) else dataset_inputs[name]
        for name, source in config.datasets.items()
    }
    pretraining_datasets = real_datasets | {name: dataset_inputs[name] for name in config.pretraining_datasets}
    needs_synthetic_data = (config.methods and "synthetic" in config.regimes) or config.vlm or config.baselines
    synthetic_jobs = [builder.add_render_job("synthetic", config.synthetic, seed=0)] if needs_synthetic_data else []
    for seed in config.seeds:
        builder.seed = seed
        encoder_jobs = {
            regime: builder.add_pretraining_jobs(regime, synthetic_jobs, pretraining_datasets)
            for regime in config.regimes
        }
        primary_encoder_jobs = encoder_jobs["real" if "real" in config.regimes else "synthetic"]
        for name, dataset in real_datasets.items():
            builder.add_probe_jobs(name, dataset, chain(*encoder_jobs.values()), primary_encoder_jobs)
            builder.add_pca_jobs(name, dataset, primary_encoder_jobs)
        builder.add_vlm_jobs(primary_encoder_jobs, synthetic_jobs, real_datasets)
        builder.add_baseline_jobs(synthetic_jobs, real_datasets)
    return list(builder.jobs.values())


def _get_method(encoder: Job | ModelInput) -> str:
    return encoder.variant if isinstance(encoder, Job) else encoder.reference


@dataclass
class _JobGraphBuilder:
    """Accumulates `jobs`. The text and order of the arguments are hashed, so changing them invalidates stored runs."""

    config: StudyConfig
    file_inputs: dict[str | None, JobInput]
    variants: list[PretrainingVariant]
    external_encoders: list[ModelInput]
    seed: int = 0
    jobs: dict[str, Job] = field(default_factory=dict)  # by name, so that a repeated job is added once

    def add_job(
        self,
        stage: str,
        variant: str,
        dataset_name: str,
        arguments: list[Argument],
        root_directory: Path,
        *name_parts: str,
        training_config: TrainingConfig = _DEFAULT_TRAINING_CONFIG,
        pretraining: PretrainingVariant | None = None,
    ) -> Job:
        argument_keys = [argument if isinstance(argument, str) else argument.key for argument in arguments]
        key = hashlib.sha256(repr(argument_keys).encode()).hexdigest()
        name = make_file_name(*name_parts, key[:6], f"seed{self.seed}" if self.seed else "")
        arguments += [f"--seed={self.seed}"] if self.seed else []
        job = Job(name, stage, variant, dataset_name, arguments, root_directory / name, key, training_config)
        return self.jobs.setdefault(name, replace(job, pretraining=pretraining))

    def add_training_job(
        self,
        stage: str,
        variant: str,
        dataset_name: str,
        arguments: list[Argument],
        training_config: TrainingConfig,
        *name_parts: str,
        pretraining: PretrainingVariant | None = None,
    ) -> Job:
        options = {"recipe": self.config.recipe, "steps": training_config.steps, "minutes": training_config.minutes}
        arguments += [f"--{name}={value}" for name, value in options.items() if value is not None]
        arguments += [
            f"--set={key}={value}" for key, value in sorted(flatten_mapping(training_config.settings).items())
        ]
        return self.add_job(
            stage,
            variant,
            dataset_name,
            arguments,
            RUNS_ROOT,
            *name_parts,
            training_config=training_config,
            pretraining=pretraining,
        )

    def add_render_job(self, dataset_name: str, render_config: RenderConfig, seed: int) -> Job:
        arguments: list[Argument] = ["render", f"--lang={render_config.lang}", f"--lines={render_config.lines}"]
        arguments.append(f"--seed={seed}")
        arguments += [] if render_config.characters is None else [f"--characters={render_config.characters}"]
        arguments += [f"--family={family}" for family in render_config.family]
        for flag, path in (("--text", render_config.text), ("--fonts", render_config.fonts)):
            arguments += [flag, self.file_inputs[path]] if path else []
        return self.add_job("render", "", dataset_name, arguments, DATA_ROOT / "rendered", dataset_name)

    def add_rendered_dataset(self, name: str, render_config: RenderConfig) -> Job:
        """Add jobs that render, export and import lines, so that the resulting dataset is not marked as synthetic."""
        seed = int.from_bytes(hashlib.sha256(name.encode()).digest()[:3])
        render_job = self.add_render_job(name, render_config, seed)
        export_job = self.add_job("export", "", name, ["export", render_job, "--force"], DATA_ROOT / "exported", name)
        return self.add_job("import", "", name, ["import", export_job, "--force"], DATA_ROOT, name)

    def add_pretraining_jobs(
        self, regime: str, synthetic_jobs: list[Job], real_datasets: dict[str, JobInput | Job]
    ) -> list[Job]:
        datasets = synthetic_jobs if regime == "synthetic" else real_datasets.values()
        dataset_name = "synthetic" if regime == "synthetic" else ""
        probe_dataset, jobs = next(iter(real_datasets.values())), []
        for variant in self.variants:
            method, size = variant.method, variant.size
            objective: Argument = method
            if method not in OBJECTIVES:
                objective = ModelInput(method, f"{method} {compute_source_checksum(resolve_objective(method))}")
            arguments: list[Argument] = ["pretrain", objective, *datasets, f"--size={size}"]
            arguments += ["--probe-data", probe_dataset]
            name_parts = method, size, regime
            jobs.append(
                self.add_training_job(
                    "pretrain",
                    method,
                    dataset_name,
                    arguments,
                    variant.training_config,
                    *name_parts,
                    pretraining=variant,
                )
            )
        return list(dict.fromkeys(jobs))

    def list_random_controls(self) -> list[tuple[str, PretrainingVariant]]:
        """Return the source of a random encoder for each variant. Variants of one architecture give the same job."""
        return [
            (format_random_source(variant.encoder_settings, self.config.recipe, variant.size), variant)
            for variant in self.variants
        ]

    def add_probe_jobs(
        self, dataset_name: str, dataset: Argument, encoder_jobs: Iterable[Job], primary_encoder_jobs: Iterable[Job]
    ) -> None:
        if not (probe_config := self.config.probe):
            return
        for source, variant in self.list_random_controls():
            arguments: list[Argument] = ["probe", source, dataset, f"--size={variant.size}"]
            name_parts = ["probe-random-on", dataset_name]
            self.add_training_job(
                "probe", "random", dataset_name, arguments, probe_config, *name_parts, pretraining=variant
            )
        encoders: list[Job | ModelInput] = [*encoder_jobs, *self.external_encoders]
        for encoder in encoders:
            regime = (encoder.dataset_name or "real") if isinstance(encoder, Job) else ""
            method, arguments = _get_method(encoder), ["probe", encoder, dataset]
            name_parts = ["probe", method, regime, "on", dataset_name]
            self.add_training_job("probe", method, dataset_name, arguments, probe_config, *name_parts)
        encoders = [*primary_encoder_jobs, *self.external_encoders]
        for encoder in encoders if probe_config.labels else ():
            label_flags = (f"--labels={budget}" for budget in probe_config.labels)
            method, arguments = _get_method(encoder), ["probe", encoder, dataset, "--head=bilstm", *label_flags]
            name_parts = ["budgets", method, "on", dataset_name]
            self.add_training_job("budgets", method, dataset_name, arguments, probe_config, *name_parts)

    def add_pca_jobs(self, dataset_name: str, dataset: Argument, encoder_jobs: list[Job]) -> None:
        """Add two jobs per basis with the same output directory: the sweep, then the R²-gaps of `encoder_jobs`."""
        if not (pca_config := self.config.pca):
            return
        for basis in pca_config.bases:
            variance_flags = (f"--variance={fraction}" for fraction in pca_config.variance)
            arguments: list[Argument] = ["pca", dataset, f"--basis={basis}", *variance_flags]
            job = self.add_training_job("pca", basis, dataset_name, arguments, pca_config, "pca", dataset_name, basis)
            gaps_job = replace(job, name=f"{job.name}-gaps", stage="gaps", encoder_jobs=encoder_jobs)
            self.jobs[gaps_job.name] = replace(gaps_job, external_encoders=self.external_encoders)

    def add_vlm_jobs(
        self, encoder_jobs: list[Job], synthetic_jobs: list[Job], real_datasets: dict[str, JobInput | Job]
    ) -> None:
        if not (vlm_config := self.config.vlm):
            return
        size_flag = f"--size={self.config.size}"
        arguments: list[Argument] = ["vlm", "lm", "--text", self.file_inputs[vlm_config.lm.text], size_flag]
        language_model_job = self.add_training_job("lm", "", "", arguments, vlm_config.lm, "lm")
        encoders: list[tuple[Job | str, PretrainingVariant | None]] = [(job, job.pretraining) for job in encoder_jobs]
        encoders += self.list_random_controls()
        for encoder, variant in encoders:
            assert variant
            method = encoder.variant if isinstance(encoder, Job) else "random"
            arguments = ["vlm", "align", encoder, *synthetic_jobs, "--lm", language_model_job, f"--size={variant.size}"]
            align_job = self.add_training_job(
                "align", method, "synthetic", arguments, vlm_config.align, "align", method, pretraining=variant
            )
            for name, dataset in real_datasets.items():
                arguments = ["vlm", "tune", align_job, dataset]
                tune_job = self.add_training_job("tune", method, name, arguments, vlm_config.tune, "tune", method, name)
                arguments = ["vlm", "tune", tune_job, dataset, "--unfreeze"]
                self.add_training_job(
                    "unfreeze", method, name, arguments, vlm_config.unfreeze, "unfreeze", method, name
                )

    def add_baseline_jobs(self, synthetic_jobs: list[Job], real_datasets: dict[str, JobInput | Job]) -> None:
        for model, baseline_config in self.config.baselines.items():
            size_flags = [f"--size={self.config.size}"] if model == "dtrocr" else []
            arguments: list[Argument] = ["vlm", "baseline", model, *synthetic_jobs, *size_flags, "--split=val"]
            pretraining_job = self.add_training_job(
                "synthetic", model, "synthetic", arguments, baseline_config.synthetic, model, "synthetic"
            )
            for name, dataset in real_datasets.items():
                arguments = ["vlm", "baseline", model, dataset, "--init", pretraining_job]
                self.add_training_job("real", model, name, arguments, baseline_config.real, model, name)
