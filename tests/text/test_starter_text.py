import string

import pytest

from htrkit.text.starter_text import generate_starter_paragraphs


@pytest.mark.parametrize(
    ("language", "language_characters"),
    [("en", "“”"), ("fr", "éèêàçœùîôÉ«»"), ("de", "äöüßÜ„"), ("es", "áéíóúñ¿¡"), ("it", "àèéìòùÈ")],
)
def test_starter_text_contains_the_language_specific_characters(language, language_characters):
    expected = language_characters + "ABCDEFGHILMNOPRSTV" + string.digits + ".,;:!?-()"
    assert set(expected) <= set("".join(generate_starter_paragraphs(language, 10_000)))
