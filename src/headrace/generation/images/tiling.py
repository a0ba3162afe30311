"""Decoding takes more memory than any step before it. Where it runs out, the same latents are decoded in tiles."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from headrace.errors import HeadraceError
from headrace.runtime.recovery.shortage import bytes_wanted

_TILE_SIZE = re.compile(r"tile_(sample|latent)_(min|stride|min_overlap)_(size|height|width)")


class DecodingError(HeadraceError):
    """The smallest tiles do not fit either. `latents` has what `vae.decode` was given, for each picture that failed."""

    def __init__(self, latents: list[torch.Tensor]) -> None:
        super().__init__("Decoding runs out of memory, even in the smallest tiles that this VAE has.")
        self.latents = latents


@contextmanager
def when_memory_runs_out(pipeline: Any, note: Callable[[str], None]) -> Iterator[None]:
    """Tiles stay on for the rest of the block. The VAE is then as it was."""
    vae = getattr(pipeline, "vae", None)
    if vae is None or not hasattr(vae, "decode"):
        yield
        return
    before, decode = {name: value for name, value in vars(vae).items() if _is_ours_to_change(name)}, vae.decode
    undecoded: list[torch.Tensor] = []  # One list for all the errors, since only the first is raised to the caller.

    def decode_or_tile(latents: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        was_tiled = getattr(vae, "use_tiling", False)
        while True:
            try:
                return decode(latents, *args, **kwargs)
            except (RuntimeError, MemoryError) as error:
                if not (isinstance(error, torch.OutOfMemoryError) or bytes_wanted(error)):
                    raise
            # Outside the handler, so that the failed attempt's activations are free.
            if not _use_smaller_tiles(vae):
                undecoded.append(latents.cpu().contiguous())
                raise DecodingError(undecoded)
            if not was_tiled:
                note("Decoding ran out of memory, so the VAE now works in tiles, which changes pixels slightly.")
                was_tiled = True

    vae.decode = decode_or_tile
    try:
        yield
    finally:
        del vae.decode
        vars(vae).update(before)


def _is_ours_to_change(name: str) -> bool:
    return name == "decode" or name.startswith(("tile_", "use_"))


def _use_smaller_tiles(vae: Any) -> bool:
    """A VAE's own tiles may be as large as the whole picture, so after them come halves, while they divide evenly."""
    if not hasattr(vae, "use_tiling"):
        return False
    if not vae.use_tiling:
        vae.enable_tiling()
        return True
    sizes = {name: size for name, size in vars(vae).items() if _TILE_SIZE.fullmatch(name)}
    in_latents = [size for name, size in sizes.items() if "latent" in name]
    if in_latents:  # These tiles overlap by a quarter, which must stay a whole number of latents.
        can_halve = all(size % 8 == 0 for size in in_latents)
    else:
        ratio = getattr(vae, "spatial_compression_ratio", None)
        can_halve = bool(sizes and ratio and all(size % (2 * ratio) == 0 for size in sizes.values()))
    if can_halve:
        vars(vae).update({name: size // 2 for name, size in sizes.items()})
    return can_halve
