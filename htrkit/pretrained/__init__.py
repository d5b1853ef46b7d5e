"""The files of the built-in recognizer, and the name that selects it."""

from pathlib import Path

from htrkit.core.filesystem import StrPath

BUILTIN_NAME = "builtin"
BUILTIN_WEIGHTS_PATH = Path(__file__).with_name("builtin.safetensors")
BUILTIN_LINE_HASHES_PATH = Path(__file__).with_name("line_hashes.npy")


def resolve_run_path(run: StrPath) -> Path:
    """Return the path that a RUN argument denotes. An existing file or directory named "builtin" takes precedence."""
    path = Path(run)
    return BUILTIN_WEIGHTS_PATH if path == Path(BUILTIN_NAME) and not path.exists() else path
