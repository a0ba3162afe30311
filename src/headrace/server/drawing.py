"""A request to a diffusion pipeline."""

import base64
import io
from typing import Any

from headrace.errors import OptionError
from headrace.server.jobs import Job
from headrace.server.schema import ImageBody

MOST_PIXELS = 2048 * 2048


class DrawingJob(Job):
    """Sends each picture as a PNG in base64."""

    def __init__(self, pipeline: Any, body: ImageBody) -> None:
        from headrace.generation import images

        super().__init__()
        width, height = (None, None) if body.size == "auto" else map(int, body.size.split("x"))
        if (width or 0) * (height or 0) > MOST_PIXELS:
            raise OptionError(f"size: an image may have {MOST_PIXELS:,} pixels.")
        settings = images.Settings(
            steps=body.steps, width=width, height=height, guidance=body.guidance, negative_prompt=body.negative_prompt
        )
        self._draw = lambda on_step: images.draw(pipeline, [body.prompt or None], settings, body.seed, body.n, on_step)

    def run(self, on_step: Any) -> None:
        for picture in self._draw(on_step):
            picture.frames[0].save(file := io.BytesIO(), "PNG")
            self.send({"b64_json": base64.b64encode(file.getvalue()).decode(), "seed": picture.seed})
