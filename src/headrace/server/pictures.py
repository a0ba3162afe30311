"""Images in requests and answers. They are always data: no address is fetched, and no file is opened."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from headrace.errors import OptionError
from headrace.server.errors import ApiError
from headrace.server.jobs import Job
from headrace.server.schema import ImageBody

MOST_IMAGES = 8
MOST_PIXELS = 40_000_000
"""In all the images of one request."""
MOST_DRAWN_PIXELS = 2048 * 2048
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


class DrawingJob(Job):
    """Sends each picture as a PNG in base64."""

    def __init__(self, pipeline: Any, body: ImageBody) -> None:
        from headrace.generation import images

        super().__init__()
        width, height = (None, None) if body.size == "auto" else map(int, body.size.split("x"))
        if (width or 0) * (height or 0) > MOST_DRAWN_PIXELS:
            raise OptionError(f"size: an image may have {MOST_DRAWN_PIXELS:,} pixels.")
        settings = images.Settings(
            steps=body.steps, width=width, height=height, guidance=body.guidance, negative_prompt=body.negative_prompt
        )
        self._draw = lambda on_step: images.draw(pipeline, [body.prompt or None], settings, body.seed, body.n, on_step)

    def run(self, on_step: Any) -> None:
        for picture in self._draw(on_step):
            picture.frames[0].save(file := io.BytesIO(), "PNG")
            self.send({"b64_json": base64.b64encode(file.getvalue()).decode(), "seed": picture.seed})
