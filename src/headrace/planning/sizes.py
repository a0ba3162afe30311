"""Budgets as people write them, and byte counts as people read them."""

import math
import numbers
import re
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal

from headrace.errors import OptionError

_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*(%|(?:([kmgt])(i)?)?(?:b|bytes?)?)")
_GROUPED = re.compile(r"\d{1,3}(,\d{3}){2,}")


@dataclass(frozen=True)
class Size:
    """A number of bytes, a share of the total, or one of the words "auto" and "min"."""

    nbytes: int = 0
    share: float = 0.0
    word: str = ""

    def of(self, total: int) -> int:
        return self.nbytes + int(self.share * total)


def parse_size(option: str, value: object, words: tuple[str, ...] = ("auto", "min")) -> Size:
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf:
        return Size(nbytes=int(float(value)))
    text = value.strip().lower().replace("_", "") if isinstance(value, str) else ""
    if text in words:
        return Size(word=text)
    text = _GROUPED.sub(lambda found: found[0].replace(",", ""), text)
    if "," in text:
        raise OptionError(f"{option}={value!r}: a comma can mean two things. Write it like '1.5GB' or '1500MB'.")
    match = _SIZE.fullmatch(text)
    if match and match[2] != "%":
        unit = (1024 if match[4] else 1000) ** " kmgt".index(match[3] or " ")
        return Size(nbytes=int(Decimal(match[1]) * unit))
    if match and float(match[1]) <= 100:
        return Size(share=float(match[1]) / 100)
    choices = ", ".join(map(repr, ("8GB", "7.5GiB", "50%", *words)))
    raise OptionError(f"{option}={value!r} is not a size. Give a number of bytes, or one like {choices}.")


def parse_speed(option: str, value: object) -> int:
    """Bytes a second, from a number or the likes of "3.5GB/s"."""
    with suppress(OptionError):
        size = parse_size(option, value.strip().removesuffix("/s") if isinstance(value, str) else value)
        if size.nbytes >= 1000:
            return size.nbytes
    raise OptionError(f"{option}={value!r} is not a speed. Give one like '3.5GB/s'.")


def format_size(nbytes: float) -> str:
    """Rounded up, so that a size that is given as enough is enough."""
    for unit, scale in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if nbytes * 10_000 > 9_999 * scale:  # What would round up to 1000.0 takes the next unit.
            digits = 2 if nbytes < 10 * scale else 1
            return f"{-(-int(nbytes) * 10**digits // scale) / 10**digits:.{digits}f} {unit}"
    return f"{int(nbytes)} B"
