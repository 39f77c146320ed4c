"""Wording for messages, and text from outside made safe for a terminal."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Escapes control characters, so that a name cannot move the cursor or recolour the screen."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def counted(number: int, noun: str) -> str:
    """Returns the number with its noun, as in '1 card' or '2 cards'."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(items: Sequence[str], limit: int = 5) -> str:
    """Joins up to `limit` items with commas, and says how many more there are."""
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def duration(seconds: float) -> str:
    """Formats a time as '42s', '3m 22s', '5h 03m 22s' or '2d 05h 03m'."""
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02}h {minutes:02}m"
    if hours:
        return f"{hours}h {minutes:02}m {whole_seconds:02}s"
    return f"{minutes}m {whole_seconds:02}s" if minutes else f"{whole_seconds}s"


def rough_duration(seconds: float) -> str:
    """Formats an estimate, in the two largest units of `duration`."""
    return " ".join(duration(seconds).split()[:2])
