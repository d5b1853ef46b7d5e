"""The canonical form of transcription text."""

import unicodedata

_ZERO_WIDTH_DELETIONS = dict.fromkeys([0xFEFF, 0x200B])


def normalize_text(text: str) -> str:
    """Return `text` in NFC with collapsed whitespace. NFKC is avoided because it maps the long s (U+017F) to "s"."""
    return " ".join(unicodedata.normalize("NFC", text.translate(_ZERO_WIDTH_DELETIONS)).split())
