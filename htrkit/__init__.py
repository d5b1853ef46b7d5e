"""Handwritten text recognition: every command of the `htrkit` program, as a typed function.

The functions are imported on first use, so that `htrkit --help` never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from htrkit.core.errors import UserError as UserError
from htrkit.core.version import __version__ as __version__

if TYPE_CHECKING:
    from htrkit.commands.doctor import doctor as doctor
    from htrkit.commands.evaluate import evaluate as evaluate
    from htrkit.commands.evaluate_segmentation import evaluate_segmentation as evaluate_segmentation
    from htrkit.commands.export import export as export
    from htrkit.commands.finetune import finetune as finetune
    from htrkit.commands.fonts import check_fonts as check_fonts
    from htrkit.commands.fonts import fetch_fonts as fetch_fonts
    from htrkit.commands.fonts import list_fonts as list_fonts
    from htrkit.commands.import_lines import import_lines as import_lines
    from htrkit.commands.inspect import inspect as inspect
    from htrkit.commands.pca import pca as pca
    from htrkit.commands.pretrain import pretrain as pretrain
    from htrkit.commands.probe import probe as probe
    from htrkit.commands.render import render as render
    from htrkit.commands.report import report as report
    from htrkit.commands.segment import segment as segment
    from htrkit.commands.suggest import suggest as suggest
    from htrkit.commands.train import train as train
    from htrkit.commands.train_detector import train_detector as train_detector
    from htrkit.commands.transcribe import transcribe as transcribe
    from htrkit.commands.vlm import vlm_align as vlm_align
    from htrkit.commands.vlm import vlm_tune as vlm_tune
    from htrkit.commands.vlm_baseline import vlm_baseline as vlm_baseline
    from htrkit.commands.vlm_lm import vlm_lm as vlm_lm
    from htrkit.data.dataset import Dataset as Dataset
    from htrkit.inference.model import load as load
    from htrkit.inference.torch_interface import collate_lines as collate_lines
    from htrkit.inference.torch_interface import load_encoder as load_encoder
    from htrkit.studies.runner import study as study

_EXPORT_MODULES = {
    "Dataset": "data.dataset",
    "check_fonts": "commands.fonts",
    "collate_lines": "inference.torch_interface",
    "doctor": "commands.doctor",
    "evaluate": "commands.evaluate",
    "evaluate_segmentation": "commands.evaluate_segmentation",
    "export": "commands.export",
    "fetch_fonts": "commands.fonts",
    "finetune": "commands.finetune",
    "import_lines": "commands.import_lines",
    "inspect": "commands.inspect",
    "list_fonts": "commands.fonts",
    "load": "inference.model",
    "load_encoder": "inference.torch_interface",
    "pca": "commands.pca",
    "pretrain": "commands.pretrain",
    "probe": "commands.probe",
    "render": "commands.render",
    "report": "commands.report",
    "segment": "commands.segment",
    "study": "studies.runner",
    "suggest": "commands.suggest",
    "train": "commands.train",
    "train_detector": "commands.train_detector",
    "transcribe": "commands.transcribe",
    "vlm_align": "commands.vlm",
    "vlm_baseline": "commands.vlm_baseline",
    "vlm_lm": "commands.vlm_lm",
    "vlm_tune": "commands.vlm",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'htrkit' has no attribute {name!r}")
    return getattr(import_module(f"htrkit.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*_EXPORT_MODULES, "UserError", "__version__"]
