"""Generate starter text: random sentences of a language's common words, with capitals, numbers and punctuation.

The sentences are meaningless. They allow rendering without downloading a corpus.
"""

import re
from collections.abc import Iterable
from functools import cache
from itertools import accumulate
from random import Random

LANGUAGES = {"en": "English", "fr": "French", "de": "German", "es": "Spanish", "it": "Italian"}
ACCENTED_LETTERS = {"en": "", "fr": "àâæçéèêëîïôœùûüÿ", "de": "äöüß", "es": "áéíñóúü", "it": "àèéìòù"}

_QUOTE_TEMPLATES = {"en": ["“{}”"], "fr": ["« {} »"], "de": ["„{}“", "»{}«"], "es": ["«{}»"], "it": ["«{}»"]}
_ELIDED_WORDS = {
    "fr": {"c", "d", "j", "l", "m", "n", "qu", "s", "t", "jusqu", "lorsqu"},
    "it": {"all", "c", "d", "dall", "dell", "l", "nell", "quest", "sull"},
}
# The word lists are case-folded, which maps ß to ss. It is restored after a diphthong and in a few stems.
_SHARP_S = re.compile(r"(ei|(?<!d)ie|au(?=sse[nr])|äu|gr[oöü]|stra|spa|fu|blo|mä|sü|sto)ss(?!ch|t[aä]d)")
_SEPARATORS = [", "] * 12 + ["; ", "; ", ": ", ": ", "-", "-", " — ", " & ", "/"]
_VOCABULARY_SIZE = 20_000
_MIN_WORD_COVERAGE = 0.05


def detect_language(texts: Iterable[str]) -> str | None:
    """Return the starter language that best matches `texts`, or None if its word list covers too few words."""
    words = re.findall(r"[^\W\d_]{3,}", " ".join(texts).casefold())
    # The word lists overlap, so each match is weighted by the word's frequency in that language.
    scores = {code: sum(_load_word_frequencies(code).get(word, 0) ** 0.1 for word in words) for code in LANGUAGES}
    best_language = max(scores, key=scores.__getitem__)
    covered_count = sum(word in _load_word_frequencies(best_language) for word in words)
    return best_language if covered_count > _MIN_WORD_COVERAGE * len(words) else None


@cache
def _load_word_frequencies(language: str) -> dict[str, float]:
    from wordfreq import get_frequency_dict  # slow to import, and unused when the user supplies text

    return get_frequency_dict(language, "small")


def generate_starter_paragraphs(language: str, word_count: int) -> list[str]:
    """Return deterministic paragraphs with about `word_count` words in total."""
    frequencies = _load_word_frequencies(language)
    word_pattern = re.compile(f"[a-z{ACCENTED_LETTERS[language]}]+('[a-z]+)?")
    vocabulary = [word for word in frequencies if word_pattern.fullmatch(word)][:_VOCABULARY_SIZE]
    # The distribution is flattened so that rare letters occur in a small corpus.
    weights = [frequencies[word] ** 0.8 * (1 if word.isascii() else 2) for word in vocabulary]
    if language == "de":
        vocabulary = [_SHARP_S.sub(r"\1ß", word) for word in vocabulary]
    random, cumulative_weights = Random(language), list(accumulate(weights))

    def sample_sentence() -> str:
        words = random.choices(vocabulary, cum_weights=cumulative_weights, k=random.randint(4, 16))
        return _format_sentence(words, language, random)

    return [" ".join(sample_sentence() for _ in range(5)) for _ in range(word_count // 50)]


def _format_sentence(words: list[str], language: str, random: Random) -> str:
    capital_probability = 0.4 if language == "de" else 0.08
    tokens = []
    for word in words[:-1]:
        variate = random.random()
        if word in _ELIDED_WORDS.get(language, ()):
            tokens.append(word + random.choice("''’"))
        elif variate < 0.04:
            tokens.append(_sample_number(random) + " ")
        else:
            word = word.upper() if variate < 0.047 else word.capitalize() if variate > 1 - capital_probability else word
            tokens.append(word + (random.choice(_SEPARATORS) if random.random() < 0.13 else " "))
    text = "".join(tokens) + words[-1]
    terminator = random.choice(["."] * 7 + ["?", "!", "..."])
    prefix = {"?": "¿", "!": "¡"}.get(terminator, "") if language == "es" else ""
    text = prefix + text[0].upper() + text[1:] + (" " if language == "fr" and terminator in "?!" else "") + terminator
    if random.random() < 0.15:
        return random.choice([*_QUOTE_TEMPLATES[language] * 2, '"{}"', "({})"]).format(text)
    return text


def _sample_number(random: Random) -> str:
    day, month, year = random.randint(1, 28), random.randint(1, 12), random.randint(1500, 2030)
    amount = random.randint(0, 999)
    return random.choice([f"{day}", f"{year}", f"{amount}", f"{day}/{month}/{year}", f"{amount}.{day:02}", f"{day}%"])
