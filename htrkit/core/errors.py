"""Errors that a user can act on. The CLI prints them as one message, without a traceback."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

_MAX_REASONS_SHOWN = 10


class UserError(Exception):
    """An invalid argument or input. The message names the file or parameter, the cause and the next step."""


class SettingsMismatchError(UserError):
    """An existing output was created from different settings or inputs."""


class InvalidInputError(Exception):
    """An input file or line cannot be used. The message gives the reason."""


class AbortedError(Exception):
    """An operation ended early for a known reason. Saved state is intact, and the message says how to resume."""


class SignalInterruptError(AbortedError):
    """An operation was aborted by a signal."""


@dataclass(frozen=True)
class SkippedItem:
    """An input that was skipped, and the reason."""

    source: str
    reason: str


def require_choice(parameter_name: str, value: str, choices: Collection[str]) -> None:
    """Raise `UserError` if `value` is not in `choices`, suggesting the closest match."""
    if value not in choices:
        close_matches = get_close_matches(value, choices, n=1)
        hint = f"did you mean {close_matches[0]}? Choose" if close_matches else "choose"
        raise UserError(f"unknown {parameter_name} {value!r}; {hint} from {', '.join(choices)}")


def make_no_usable_input_error(message: str, skipped: Sequence[SkippedItem]) -> UserError:
    """Build a `UserError` from `message` followed by the reasons of the first `skipped` items."""
    return UserError(message + "".join(f"\n  {item.source}: {item.reason}" for item in skipped[:_MAX_REASONS_SHOWN]))
