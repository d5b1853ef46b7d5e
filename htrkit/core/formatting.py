"""Quantities in messages."""


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Return `count` with its noun, such as "1 page" or "1,200 pages". `plural` defaults to `singular` + "s"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_minutes(minutes: float) -> str:
    """Return a duration in whole seconds below one minute, and otherwise in minutes with at most one decimal."""
    if (seconds := round(minutes * 60)) < 60:
        return format_count(seconds, "second") if seconds else "under 1 second"
    number = f"{minutes:,.1f}".removesuffix(".0")
    return f"{number} minute" if number == "1" else f"{number} minutes"
