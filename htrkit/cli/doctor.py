"""Argument parsing and output for `htrkit doctor`."""

import htrkit
from htrkit.cli.output import JsonOption, print_result
from htrkit.cli.training_options import Device, Kernels


def doctor(device: Device = "auto", kernels: Kernels = "auto", as_json: JsonOption = False) -> None:
    """Show the device, precision and kernels that would run, and why."""
    report = htrkit.doctor(device=device, kernels=kernels)
    text_lines = [
        f"Device     {report.device} ({report.device_name}); the default size is {report.default_size}",
        f"Precision  {report.precision}: {report.precision_reason}",
        f"Kernels    {report.kernels}",
        *(f"  {op:14} {reason}" for op, reason in report.kernel_reasons.items()),
        "Versions",
        *(f"  {name:14} {version or 'not installed'}" for name, version in report.versions.items()),
    ]
    print_result(report, as_json, text_lines)
