"""The example in docs/new-objective.md works, both as it is now and as it was at commit 31a5b0b."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

import htrkit
from htrkit.objectives import OBJECTIVES
from tests.compatibility.commands import format_pretrain_command, run_command

DOCUMENTS = {"current": Path(__file__).parents[2] / "docs" / "new-objective.md", "format_v1": Path("new-objective.md")}


@pytest.mark.parametrize("version", DOCUMENTS)
def test_documented_objective_trains_and_loads(version, tmp_path, monkeypatch):
    document = DOCUMENTS[version].read_text(encoding="utf-8")
    (source_code,) = re.findall(r"```python\n(.*?)```", document, re.DOTALL)
    (assignment,) = re.findall(r"htrkit pretrain denoise(?::Denoise)? --set (\w+=\w+)", document)
    module = ModuleType("denoise")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(source_code, vars(module))
    monkeypatch.setitem(OBJECTIVES, "denoise", module.Denoise)

    command_line = format_pretrain_command("denoise", f"{assignment} every=0")
    result = run_command(f"{command_line} --steps 20 --device cpu -o '{tmp_path / 'run'}'")

    assert result["loss_last"] < result["loss_first"]
    (features,) = htrkit.load(result["path"], device="cpu").features(["source/images/test0_0.png"])
    assert features.shape[1] == 32
