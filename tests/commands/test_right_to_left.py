"""Right-to-left text through rendering, captions, training targets and decoding."""

from importlib.resources import files
from pathlib import Path
from random import Random

import numpy as np
import pytest
from PIL import Image

import htrkit
from htrkit.data.ctc_targets import CharacterEncoder
from htrkit.data.sampling import DatasetSubset
from htrkit.data.tokenization import decode_tokens, encode_texts, train_tokenizer
from htrkit.imaging.captions import draw_caption
from htrkit.imaging.rasterizer import GlyphCache
from htrkit.models.ctc_head import CtcHead
from htrkit.models.ngram_model import train_ngram_model
from htrkit.models.serialization import Weights
from htrkit.synthesis.fonts import load_fonts
from htrkit.synthesis.line_renderer import sample_style
from htrkit.synthesis.matched_lines import render_matched_lines
from htrkit.text.charset import build_charset

FONT_PATH = Path(str(files("matplotlib") / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf"))
ALEF, BET, BEH = "\u05d0", "\u05d1", "\u0628"
LOGICAL, VISUAL = f"{ALEF}{BET} 12)", f"(12 {BET}{ALEF}"


def test_shaping_orders_runs_mirrors_brackets_and_joins_arabic():
    (font,), _ = load_fonts([FONT_PATH], 1)
    glyph_cache = GlyphCache(font.load_face(), 20)

    def shape_glyph_ids(text):
        return [info.codepoint for info in glyph_cache.shape_line(text)[0]]

    assert shape_glyph_ids(LOGICAL) == [glyph_cache.font.get_nominal_glyph(ord(character)) for character in VISUAL]
    assert len({*shape_glyph_ids(BEH * 3), *shape_glyph_ids(BEH)}) == 4
    assert {ALEF, BEH, "\u0647"} <= set(font.charset)
    assert sample_style(font, Random(0)).render_line(f"{BEH * 3} 12", "ar", Random(0)).min() < 128


def test_caption_has_the_label_first_and_the_text_in_visual_order():
    def draw(*parts):
        image = Image.new("L", (200, 26), 255)
        draw_caption(image, "".join(parts), 0, 19)
        columns = np.flatnonzero(np.asarray(image).min(0) < 255)
        return np.asarray(image)[:, columns[0] : columns[-1] + 1]

    caption, first_letter, label = draw("id: ", ALEF, " ", BET), draw(ALEF), draw("id")
    assert not np.array_equal(first_letter, draw(BET))
    assert np.array_equal(caption[:, -first_letter.shape[1] :], first_letter)
    assert np.array_equal(caption[:, : label.shape[1]], label)


@pytest.mark.parametrize("is_legacy", [False, True])
def test_ctc_targets_are_visual_and_only_a_new_head_reorders_them(is_legacy):
    head = CtcHead(4, 0, build_charset([LOGICAL]))
    (symbols,) = CharacterEncoder(head.charset)([LOGICAL])
    assert "".join(head.charset[symbol] for symbol in symbols) == VISUAL
    config = {key: value for key, value in head.config.items() if not (is_legacy and key == "visual_order")}
    loaded_head = Weights(head.state_dict(prefix="ctc."), {"ctc": config}).load_ctc_head()
    assert loaded_head.decode_symbols(np.array(symbols)) == (VISUAL if is_legacy else LOGICAL)


def test_language_models_are_trained_in_visual_order():
    ngrams = train_ngram_model([[ALEF + BET] * 5], f" {ALEF}{BET}", 3)
    (alef_score, bet_score), _ = ngrams.advance_states(ngrams.create_initial_states(2), np.array([1, 2]))
    assert bet_score > alef_score
    tokenizer = train_tokenizer([LOGICAL], 260)
    ((*tokens, _),) = encode_texts(tokenizer, [LOGICAL])
    assert (decode_tokens(tokenizer, tokens), decode_tokens(tokenizer, tokens, visual_order=False)) == (LOGICAL, VISUAL)


def test_matched_lines_name_the_fonts_option_if_no_font_has_the_script(tmp_path, capsys):
    random = Random(0)
    corpus = [" ".join(["".join(random.choices(ALEF + BET, k=6)), str(index)]) for index in range(200)]
    (tmp_path / "he.txt").write_text("\n\n".join(corpus), encoding="utf-8")
    htrkit.render("he", lines=4, text=tmp_path / "he.txt", fonts=FONT_PATH, output=tmp_path / "data")
    subsets = [DatasetSubset(htrkit.Dataset(tmp_path / "data"), np.arange(4))]
    assert render_matched_lines(tmp_path / "none", subsets, [corpus], load_fonts([], 1)[0], 16, 0) is None
    assert "Rendered nothing" in (error_output := capsys.readouterr().err) and "--fonts" in error_output
    assert render_matched_lines(tmp_path / "some", subsets, [corpus], load_fonts([FONT_PATH], 1)[0], 16, 0) is not None
