"""`htrkit doctor`: report the device, precision and kernels that would be selected, with the reasons."""

import platform
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from htrkit.core.version import __version__
from htrkit.runtime.context import create_execution_context, has_fast_bf16

_REPORTED_PACKAGES = ("torch", "triton", "numpy", "h5py", "pillow", "uharfbuzz", "tensorboard")


@dataclass(frozen=True)
class EnvironmentReport:
    device: str
    device_name: str
    default_size: str
    precision: str
    precision_reason: str
    kernels: str
    kernel_reasons: dict[str, str]
    versions: dict[str, str | None]


def doctor(*, device: str = "auto", kernels: str = "auto") -> EnvironmentReport:
    """Describe the execution environment. On a GPU with no cached validation results, also validate each kernel."""
    context = create_execution_context(device, "auto", kernels)
    return EnvironmentReport(
        device=str(context.device),
        device_name=context.device_name,
        default_size=context.default_size,
        precision=context.precision,
        precision_reason=f"the device has {'' if has_fast_bf16(context.device) else 'no '}bf16 instructions",
        kernels=context.selection.kernels,
        kernel_reasons=context.selection.reasons,
        versions={"htrkit": __version__, "python": platform.python_version()}
        | {package: _get_installed_version(package) for package in _REPORTED_PACKAGES},
    )


def _get_installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
