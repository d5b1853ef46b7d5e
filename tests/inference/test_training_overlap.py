import numpy as np
import pytest

import htrkit
from htrkit.data.line import Line
from htrkit.data.manifest import Manifest
from htrkit.data.shard import GRAY_CODEC, write_shard
from htrkit.inference import training_overlap
from htrkit.inference.training_overlap import hash_texts, log_training_overlap

TRAINING_TEXTS = [f"l'été de la comtesse {name}" for name in ("Anne", "Berthe", "Claire", "Diane")] + ["Monsieur"]


@pytest.mark.parametrize(
    ("texts", "origin", "expects_notice"),
    [
        ([text.replace("'", "’").replace("s", "ſ") + "." for text in TRAINING_TEXTS], {"builtin": True}, True),
        (TRAINING_TEXTS, {}, False),
        (["Monsieur", "une autre ligne de texte", *TRAINING_TEXTS[:1] * 5], {"builtin": True}, False),
    ],
    ids=["other conventions", "other model", "one shared formula"],
)
def test_notice_requires_several_training_lines(tmp_path, monkeypatch, capsys, texts, origin, expects_notice):
    np.save(tmp_path / "hashes.npy", hash_texts(TRAINING_TEXTS))
    monkeypatch.setattr(training_overlap, "BUILTIN_LINE_HASHES_PATH", tmp_path / "hashes.npy")
    image = np.zeros((64, 8), np.uint8)
    write_shard(
        tmp_path / "shard.h5", [Line(str(index), image, text, "val") for index, text in enumerate(texts)], GRAY_CODEC
    )
    Manifest({}, ["shard.h5"], []).write(tmp_path)
    log_training_overlap(origin, htrkit.Dataset(tmp_path))
    assert ("was trained on" in capsys.readouterr().err) == expects_notice
