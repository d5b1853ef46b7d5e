"""Say how far a transcription can be trusted, from the model's confidence."""

import math

# Across collections, the built-in model's 1 - CER is a power of its confidence, with an exponent in this range.
_ACCURACY_EXPONENTS = (0.5, 1.3)
_VERDICTS = (  # by the upper end of the expected CER
    (15, "It is good enough to search, and to read with care; proofread it before quoting it"),
    (35, "It shows what the pages are about, but a search will miss many words"),
    (math.inf, "Most words are probably wrong"),
)


def estimate_builtin_cer(confidence: float) -> tuple[int, int]:
    """Return a likely range, in percent. `confidence` is the geometric mean over all recognized characters."""
    low, high = (100 * (1 - confidence**exponent) for exponent in _ACCURACY_EXPONENTS)
    return math.floor(low), min(math.ceil(high) + 1, 100)


def describe_reliability(confidence: float | None, expected_cer: tuple[int, int] | None) -> str:
    if confidence is None:
        return ""
    if expected_cer is None:
        return f"Mean confidence {confidence:.2f}; `htrkit evaluate` measures the error rate on transcribed lines."
    low, high = expected_cer
    verdict = next(text for max_cer, text in _VERDICTS if high <= max_cer)
    return (
        f"Expect about {low} to {high} wrong characters in 100: an estimate from the built-in model's mean confidence "
        f"({confidence:.2f}), valid only for the Latin script. {verdict}. "
        "For fewer errors, correct 20 lines or more and run `htrkit train`."
    )
