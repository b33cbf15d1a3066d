"""The error for mistakes that a user can put right."""

import difflib
import sysconfig
import traceback
from collections.abc import Iterable
from numbers import Real
from pathlib import Path


class UserError(ValueError):
    """A mistake in an option, a path or a file. The message is one line that names the cause."""


class SeveralErrors(UserError):
    """Mistakes that are best put right together. The message has a line for each."""


class NotFinite(UserError):
    """A NaN or an infinity, stopped before it could reach a saved model or a score."""


def unknown_name(kind: str, name: str, known: Iterable[str], advice: str = "") -> UserError:
    """An error that suggests the nearest valid name, and lists them all unless they are many."""
    choices = list(known)
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    hint = f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""
    rest = "" if nearest and len(choices) > 15 else f" Choose from: {listed(choices, 60)}."
    return UserError(f"Unknown {kind} '{name}'.{hint}{rest} {advice}".rstrip())


def require_at_least(least: int, **options: float | None) -> None:
    """Refuse any of these options that is set below `least`."""
    for name, value in options.items():
        if value is not None and not (isinstance(value, Real) and float(value) >= least):
            raise UserError(f"{name} must be at least {least}, not {value}.")


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def place_in_own_code(error: BaseException) -> str:
    """` (file, line n)` for the last of the user's own lines that an error passed through, if any."""
    libraries = (str(Path(__file__).parent), "<", *(sysconfig.get_path(each) for each in ("stdlib", "purelib")))
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(libraries)]
    return f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""


def listed(names: Iterable[object], most: int = 8) -> str:
    """Names joined with commas, cut short where there are many."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest
