"""Match region types across vocabularies: SegmOnto, as in `MarginTextZone:note`, and that of PAGE XML."""

from collections.abc import Iterable

from htrkit.document.page import REGION_TYPES, TextRegion

PAGE_REGION_TYPES = dict(zip(REGION_TYPES, ("paragraph", "marginalia", "page-number", "header"), strict=True))

_CANONICAL_NAMES = {page_name: name.casefold() for name, page_name in PAGE_REGION_TYPES.items()}


def matches_region_type(region: TextRegion, requested_types: Iterable[str]) -> bool:
    """Case is ignored, and a type includes its subtypes and its numbered instances."""
    name = _normalize_type(region.type or "")
    return any(
        name == requested or name.startswith((f"{requested}:", f"{requested}#"))
        for requested in map(_normalize_type, requested_types)
    )


def _normalize_type(name: str) -> str:
    return _CANONICAL_NAMES.get(name.casefold(), name.casefold())
