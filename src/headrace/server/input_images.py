"""The images of a chat. They are always data: no address is fetched, and no file is opened."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from headrace.server.errors import ApiError

MOST_IMAGES = 8
MOST_PIXELS = 40_000_000
"""In all the images of one request."""
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
"""Of the others that Pillow knows, some are decoded by running a program."""


def decode(urls: Sequence[str]) -> list[Any]:
    from PIL import Image

    from headrace.generation.vision import as_seen

    if len(urls) > MOST_IMAGES:
        raise ApiError(400, f"A request may have {MOST_IMAGES} images, and this one has {len(urls)}.", "messages")
    images, pixels = [], 0
    for url in urls:
        head, _, data = url.partition(",")
        if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
            raise ApiError(400, "Images are not fetched. Send one as data:image/png;base64,...", "messages")
        try:
            with Image.open(io.BytesIO(base64.b64decode(data)), formats=FORMATS) as image:
                if (pixels := pixels + image.width * image.height) > MOST_PIXELS:
                    raise Image.DecompressionBombError
                images.append(as_seen(image))
        except Image.DecompressionBombError:
            raise ApiError(400, f"The images of a request may have {MOST_PIXELS:,} pixels.", "messages") from None
        except (OSError, ValueError, SyntaxError):
            raise ApiError(400, f"An image cannot be read. Send it as {', '.join(FORMATS)}.", "messages") from None
    return images
