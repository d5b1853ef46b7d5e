"""Import of a user's class or function from a `module:name` reference.

Only arguments and study files supply references. A name stored in a run or a weights file is never imported.
"""

import inspect
import pkgutil
import re
import sys
import zlib
from importlib import invalidate_caches
from pathlib import Path
from typing import Any

from htrkit.core.errors import UserError

_REFERENCE_PATTERN = re.compile(r"(?!\d)\w+(\.(?!\d)\w+)*:(?!\d)\w+(\.(?!\d)\w+)*")


def is_object_reference(text: str) -> bool:
    return bool(_REFERENCE_PATTERN.fullmatch(text))


def import_object(reference: str) -> Any:
    """Import `reference` from `sys.path`, or else from the working directory, which never shadows a package."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    invalidate_caches()
    try:
        return pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise UserError(
            f"{reference}: cannot be imported ({error}); expected module:name, without .py, "
            "of a module that is installed or in the working directory"
        ) from error


def compute_source_checksum(value: Any) -> str:
    """Return the CRC-32 of the source of the module that defines `value`, or "" if it has no source file."""
    try:
        source_code = Path(inspect.getfile(value)).read_bytes()
    except (OSError, TypeError):
        return ""
    return format(zlib.crc32(source_code.replace(b"\r\n", b"\n")), "08x")
