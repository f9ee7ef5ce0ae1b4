"""Measurements as tables, which read well in a terminal and paste into Markdown."""

from collections.abc import Sequence
from statistics import median


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    lines = (" | ".join(map(str.ljust, row, widths)) for row in (header, rule, *rows))
    return "\n".join(f"| {line} |" for line in lines)


def spread(samples: Sequence[float], digits: int = 1) -> str:
    """The median, with the lowest and highest sample."""
    low, middle, high = (f"{pick(samples):.{digits}f}" for pick in (min, median, max))
    return middle if len(samples) == 1 else f"{middle} ({low}-{high})"


def share(per_second: float, limit: float) -> str:
    """A rate in billions, with its share of the limit."""
    return f"{per_second / 1e9:.1f} ({per_second / limit:.0%})"
