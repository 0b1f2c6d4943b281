"""One image of a message: from what the caller gave to the pixels that a viewer would show."""

from __future__ import annotations

import base64
import hashlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from cuca import _limits as limits
from cuca.errors import ConfigError

# Pillow knows more, but some of those start other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_Turn = Image.Transpose
# What undoes each EXIF orientation. The last four swap width and height.
_UPRIGHT = {
    2: _Turn.FLIP_LEFT_RIGHT,
    3: _Turn.ROTATE_180,
    4: _Turn.FLIP_TOP_BOTTOM,
    5: _Turn.TRANSPOSE,
    6: _Turn.ROTATE_270,
    7: _Turn.TRANSVERSE,
    8: _Turn.ROTATE_90,
}


class Picture:
    """Making one reads only a file's header. `where` names it in errors."""

    def __init__(self, part: Mapping[str, Any], where: str) -> None:
        self._where, self._content = where, _content(part, where)
        with self._opened() as image:
            sized = f"{where}, of {image.width} by {image.height},"
            limits.PIXELS.check(sized, image.width * image.height)
            limits.SIDE.check(sized, max(image.size))
            is_file = isinstance(self._content, bytes)  # a Pillow image is at the caller's page
            if is_file and image.format == "TIFF" and getattr(image, "is_animated", False):
                raise ConfigError(f"{where} has several pages; give each as an image of its own")
            if 0 in image.size:
                raise ConfigError(f"{where} is empty")
            self.size: tuple[int, int] = image.size[::-1] if _orientation(image) > 4 else image.size
            if not is_file:  # the caller may change it, or close it
                self._content = _as_shown(image).copy()
                self._content.info = {}
        data = self._content if isinstance(self._content, bytes) else self._content.tobytes()
        self.key = is_file, self.size, hashlib.sha256(data).digest()

    def pixels(self) -> Image.Image:
        """In RGB, and of `size`."""
        with self._opened() as image:
            shown = _as_shown(image)
        if shown.size != self.size:
            raise ConfigError(f"{self._where} is damaged: it is not of the size that it states")
        return shown

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        content, where = self._content, self._where
        try:
            if isinstance(content, bytes):
                Image.init()
                known = [name for name in _FORMATS if name in Image.OPEN]
                yield Image.open(io.BytesIO(content), formats=known)
            else:
                yield content
        except ConfigError:
            raise
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise limits.PIXELS.error(where) from None
        except UnidentifiedImageError:
            raise ConfigError(
                f"{where} is damaged, or is none of these: {', '.join(_FORMATS)}"
            ) from None
        except Exception as error:  # each of Pillow's decoders has its own kinds
            raise ConfigError(f"{where} is a damaged image: {error!s:.200}") from None


def _content(part: Mapping[str, Any], where: str) -> bytes | Image.Image:
    if part["type"] != "image":
        url = part.get("image_url")
        return _from_url(url.get("url") if isinstance(url, Mapping) else url, where)
    given = part.get("image")
    if isinstance(given, Image.Image):
        return given
    if isinstance(given, os.PathLike):
        given = _from_file(os.path.expanduser(given), where)
    if not isinstance(given, bytes | bytearray | memoryview):
        # JSON can spell none of these, so that no request to a server can name a file.
        raise ConfigError(
            f"{where}.image must be a pathlib.Path, bytes or a Pillow image, not "
            f"{type(given).__name__}; in JSON, give an `image_url` part with a data URL"
        )
    limits.IMAGE_BYTES.check(where, len(given))
    return bytes(given)


def _from_url(url: object, where: str) -> bytes:
    if not isinstance(url, str) or not (start := _DATA_URL.match(url)):
        raise ConfigError(
            f"{where} must have an `image_url` such as data:image/png;base64,...: "
            "no URL is fetched, and no file is opened"
        )
    limits.IMAGE_BYTES.check(where, (len(url) - start.end()) * 3 // 4)
    try:
        return base64.urlsafe_b64decode(url[start.end() :] + "==")  # either alphabet; any padding
    except ValueError as error:
        raise ConfigError(f"{where} is not valid base64: {error}") from None


def _from_file(path: str, where: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(limits.IMAGE_BYTES.most + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ConfigError(f"{where}: {path} cannot be read: {cause}") from None


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # which Pillow turns as it reads it
        return 1
    with suppress(Exception):  # a viewer passes over damaged EXIF data
        # PNG's own method would decode the image, to look past it. Browsers do not look there.
        found = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        return int(found) if found in _UPRIGHT else 1
    return 1


def _as_shown(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit sRGB, and over white where it is transparent."""
    turn, profile = _UPRIGHT.get(_orientation(image)), image.info.get("icc_profile")
    image.load()
    if image.mode.startswith("I"):
        image = _in_8_bits(image)
    elif image.mode == "F" and image.format:  # in a file, white is 1
        image = image.point(lambda level: level * 255 + 0.5)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("1", "L", "LA", "La") else "RGBA")
        alpha = image.getchannel("A")
    image = _in_srgb(image, profile) if profile else image
    image = image if image.mode == "RGB" else image.convert("RGB")
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return image if turn is None else image.transpose(turn)


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion of 16-bit grey clips, which leaves nearly all of it white."""
    levels = np.asarray(image)
    grey = Image.fromarray((levels.clip(0, 65535) >> 8).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(levels != clear).convert("L"))
    return grey


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    from PIL import ImageCms

    with suppress(ImageCms.PyCMSError, OSError):  # a viewer passes over a profile that is unsound
        own = ImageCms.getOpenProfile(io.BytesIO(profile))
        if not ImageCms.getProfileDescription(own).startswith("sRGB"):
            plain = image.convert({"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB"))
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(plain, own, srgb, outputMode="RGB") or image
    return image
