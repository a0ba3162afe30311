"""Writes a picture as an image or a video, with its sound, and with the record of how it was made."""

import json
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, PngImagePlugin

from headrace.errors import HeadraceError, OptionError
from headrace.generation.images import Picture

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".gif")
VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".gif")

_LONGEST_EXIF = 65_000


def check_suffix(path: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES + VIDEO_SUFFIXES, what: str = "output") -> None:
    if path.suffix.lower() not in suffixes:
        raise OptionError(f"-o {path}: the name of the {what} must end in one of {', '.join(dict.fromkeys(suffixes))}.")


def save(picture: Picture, path: Path) -> None:
    record, suffix = json.dumps(picture.record), path.suffix.lower()  # ASCII, which every format can hold.
    first, *rest = picture.frames
    if suffix == ".gif":
        timing: dict[str, Any] = {"duration": 1000 / picture.fps, "loop": 0} if picture.fps else {}
        first.save(path, save_all=True, append_images=rest, comment=record, **timing)
    elif suffix in VIDEO_SUFFIXES:
        _save_video(picture, path, record)
    elif suffix == ".png":
        text = PngImagePlugin.PngInfo()
        text.add_text("parameters", record)
        first.save(path, pnginfo=text)
    else:
        exif = Image.Exif()
        exif[ExifTags.Base.ImageDescription] = record[:_LONGEST_EXIF]
        (first.convert("RGB") if suffix in (".jpg", ".jpeg") else first).save(path, exif=exif)


def _save_video(picture: Picture, path: Path, record: str) -> None:
    """Not through imageio, which does not notice when ffmpeg fails."""
    from imageio_ffmpeg import get_ffmpeg_exe  # type: ignore[import-untyped]

    width, height = picture.frames[0].size
    command = [get_ffmpeg_exe(), "-y", "-v", "error"]
    command += ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", str(picture.fps), "-i", "-"]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as complaints:
        if picture.sound:
            samples, rate = picture.sound
            samples.clip(-1, 1).T.astype("<f4").tofile(track := Path(folder, "sound"))
            command += ["-f", "f32le", "-ar", str(rate), "-ac", str(len(samples)), "-i", str(track), "-c:a", "aac"]
        # H.264 needs even sizes. Left alone, ffmpeg converts colours by BT.601, and players take HD video for BT.709.
        command += ["-vf", "scale=ceil(iw/2)*2:ceil(ih/2)*2:out_color_matrix=bt709", "-colorspace", "bt709"]
        command += ["-c:v", "libx264", "-crf", "18", "-pix_fmt", "yuv420p", "-metadata", f"comment={record}"]
        ffmpeg = subprocess.Popen([*command, str(path.absolute())], stdin=subprocess.PIPE, stderr=complaints)
        with suppress(BrokenPipeError), ffmpeg:  # Then its status tells.
            assert ffmpeg.stdin
            ffmpeg.stdin.writelines(frame.convert("RGB").tobytes() for frame in picture.frames)
        if ffmpeg.wait():
            complaints.seek(0)
            raise HeadraceError(f"ffmpeg could not write {path}: {complaints.read().decode(errors='replace')[-400:]}")
