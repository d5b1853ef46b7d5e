"""Store a PCA basis in its run directory, and reuse it across runs."""

import shutil
from contextlib import suppress

import torch
from torch import Tensor

from htrkit.analysis.pca import Basis, fit_basis
from htrkit.core.console import log_message
from htrkit.core.errors import UserError
from htrkit.core.filesystem import write_atomically
from htrkit.storage.run_directory import BASIS_FILE, RunDirectory
from htrkit.storage.tensor_file import load_tensors, save_tensors


def load_or_fit_basis(run: RunDirectory, samples: Tensor, device: torch.device) -> Basis:
    """Load the basis of `run`, copy it from a sibling run with the same `basis_key`, or fit it on `samples`."""
    path, basis_key = run.path / BASIS_FILE, run.read_record()["settings"]["basis_key"]
    for candidate_path in [] if path.exists() else sorted(run.path.parent.glob(f"*/{BASIS_FILE}")):
        with suppress(UserError, OSError):  # a corrupt sibling run is skipped
            if RunDirectory(candidate_path.parent).read_record().get("settings", {}).get("basis_key") == basis_key:
                load_tensors(candidate_path)  # validates the file before it is copied
                with write_atomically(path) as temporary_path:
                    shutil.copyfile(candidate_path, temporary_path)
                log_message(f"  Reusing the basis of {candidate_path.parent}")
                break
    if path.exists():
        return Basis(samples, **{name: tensor.to(device) for name, tensor in load_tensors(path)[0].items()})
    basis = fit_basis(samples, device)
    save_tensors(path, {"mean": basis.mean, "variances": basis.variances, "vectors": basis.vectors}, {})
    return basis
