"""An image for a vision model, as a person would see it."""

from PIL import Image, ImageOps


def as_seen(image: Image.Image) -> Image.Image:
    """Upright, and on white. Beneath what is transparent there is mostly black, which would swallow a diagram."""
    layer = ImageOps.exif_transpose(image).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer).convert("RGB")
