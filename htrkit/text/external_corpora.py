"""Corpora in a dataset's language other than its transcriptions: starter text and user-supplied text."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from random import Random

from htrkit.core.console import log_message
from htrkit.text.corpus_files import read_corpus_files
from htrkit.text.normalization import normalize_text
from htrkit.text.starter_text import LANGUAGES, detect_language, generate_starter_paragraphs

_STARTER_WORD_COUNT = 100_000
_MAX_USER_TEXT_CHARACTERS = 2_000_000
_MAX_NEW_CHARACTERS = 100


def load_external_corpora(transcriptions: Sequence[str], text_paths: Sequence[Path]) -> list[list[str]]:
    """Return lists of paragraphs, each restricted to the charset of `transcriptions` plus some new alphanumerics."""
    language = detect_language(transcriptions)
    corpora = [generate_starter_paragraphs(language, _STARTER_WORD_COUNT)] if language else []
    if language:
        log_message(f"  with common words of {LANGUAGES[language]}")
    if text_paths:
        paragraphs, skipped = read_corpus_files(text_paths, [language or "any"])
        for item in skipped:
            log_message(f"  Skipped {item.source}: {item.reason}")
        corpora.append(_sample_paragraphs(paragraphs[language or "any"]))
    charset = set(" ".join(transcriptions))
    return [restricted for corpus in corpora if (restricted := _restrict_to_charset(corpus, charset))]


def _sample_paragraphs(paragraphs: list[str]) -> list[str]:
    Random(0).shuffle(paragraphs)
    return "\n".join(paragraphs)[:_MAX_USER_TEXT_CHARACTERS].split("\n")


def _restrict_to_charset(corpus: list[str], charset: set[str]) -> list[str]:
    """Convert apostrophes to the form in `charset`, then delete other characters except frequent alphanumerics."""
    text = "\n".join(corpus)
    for apostrophe, variant in ("'’", "’'"):
        text = text.replace(variant, apostrophe) if apostrophe in charset and variant not in charset else text
    counts = Counter(text)
    new_characters = [char for char, _ in counts.most_common() if char not in charset and char.isalnum()]
    deleted_characters = counts.keys() - charset - {"\n", *new_characters[:_MAX_NEW_CHARACTERS]}
    text = text.translate(dict.fromkeys(map(ord, deleted_characters)))
    return list(filter(None, map(normalize_text, text.split("\n"))))
