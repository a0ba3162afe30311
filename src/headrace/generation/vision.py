"""An image as a person would see it."""

from PIL import Image, ImageOps


def in_rgba(image: Image.Image) -> Image.Image:
    """Upright, with 8 bits a channel."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Such as a depth map. Pillow would clip it at 255.
        image = image.convert("I").point(lambda value: value / 257 + 0.5)
    return image.convert("RGBA")


def as_seen(image: Image.Image) -> Image.Image:
    """Upright, and on white. Beneath what is transparent there is mostly black, which would swallow a diagram."""
    layer = in_rgba(image)
    return Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer).convert("RGB")
