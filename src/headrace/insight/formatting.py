"""Times and tables as people read them."""

from collections.abc import Sequence


def format_time(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1000:.{0 if seconds >= 0.1 else 1 if seconds >= 0.001 else 3}f} ms" if seconds else "0 s"


def format_speed(bytes_a_second: float) -> str:
    return f"{bytes_a_second / 1e9:.2f} GB/s" if bytes_a_second >= 1e8 else f"{bytes_a_second / 1e6:.3g} MB/s"


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is set to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("   ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)
    return "\n".join(line.rstrip() for line in lines)
