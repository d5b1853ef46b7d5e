"""The Python examples of the manual, for the tests that run them."""

import re
import sys
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def read_example(document_name, marker):
    """Return the one Python block of the document that contains `marker`."""
    blocks = re.findall(r"```python\n(.*?)```", (DOCS_DIRECTORY / document_name).read_text(encoding="utf-8"), re.DOTALL)
    (source_code,) = (block for block in blocks if marker in block)
    return source_code


def write_example_module(document_name, marker, module_name, monkeypatch):
    """Write an example into the working directory. `sys.path` and `sys.modules` are restored after the test."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, module_name, None)
    del sys.modules[module_name]
    path = Path(f"{module_name}.py")
    path.write_text(read_example(document_name, marker), encoding="utf-8")
    return path
