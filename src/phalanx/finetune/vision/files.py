"""Finds, reads and decodes a sample's images. An image is a local file or bytes in the data; nothing is downloaded."""

import base64
import io
import json
import os
import re
import stat
import warnings
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple
from unicodedata import normalize
from urllib.parse import unquote

import numpy as np

from phalanx.errors import DataError, first_line
from phalanx.finetune.data.json_values import brief

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 100_000_000  # of an image's file
MAX_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 200  # a processor that scales the short side up would make a huge image of a thinner one
MAX_IMAGES = 1000  # in one sample
MAX_EMBEDDED_BYTES = 1_000_000_000  # of the images that one sample holds as bytes

ImageSource = str | bytes  # as the data gives an image: a path, a URL, base64 or its bytes
# Pillow knows more formats, and runs another program for some of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_BASE64_STARTS = ("/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR")  # JPEG, PNG, GIF and WebP
_FILE_URL = "file://"


class StoredImage(NamedTuple):
    """What is kept of an image beside a sample's tokens. It holds no path that changes when the data is moved."""

    path: str  # as the data gives it; empty if the data holds the bytes
    folder: str  # of the data's file, from the folder of the job's data
    checksum: int
    content: bytes = b""


def pack_images(images: Sequence[StoredImage]) -> bytes:
    """Returns an example's attachment: a line of JSON, and then the bytes of the images that have no file."""
    header = json.dumps([[*image[:3], len(image.content)] for image in images])
    return b"".join([header.encode(), b"\n", *(image.content for image in images)]) if images else b""


def unpack_images(attachment: bytes) -> list[StoredImage]:
    stream = io.BytesIO(attachment)
    entries = json.loads(stream.readline() or "[]")
    return [StoredImage(path, folder, checksum, stream.read(size)) for path, folder, checksum, size in entries]


class ImageFiles:
    """Looks for a relative path in `image_folder`, or else beside the data's file and in the current folder."""

    def __init__(self, data_path: str, image_folder: str | None) -> None:
        path = os.path.abspath(os.path.expanduser(data_path))
        self._root = path if os.path.isdir(path) else os.path.dirname(path)
        self._image_folder = image_folder and os.path.expanduser(image_folder)

    def folder_of(self, data_file: os.PathLike[str] | None) -> str:
        """Returns the `folder` of the images that a file names. Data from the hub has no file."""
        return os.path.relpath(os.path.dirname(os.path.abspath(data_file)), self._root) if data_file else ""

    def open(self, source: ImageSource, folder: str) -> tuple[StoredImage, "Image"]:
        """Decodes an image that the data names, so that any fault in it shows."""
        if isinstance(source, str) and (_DATA_URL.match(source) or source.startswith(_BASE64_STARTS)):
            source = _from_base64(source)
        if isinstance(source, bytes):
            return StoredImage("", "", zlib.crc32(source), source), _decode(source, "an image in the data")
        if source.lower().startswith(_FILE_URL):
            source = source[len(_FILE_URL) :].removeprefix("localhost")
            source = source if os.path.exists(source) else unquote(source)
        elif _URL.match(source):
            raise DataError(f"the image {brief(source)} is a URL, and none is fetched; download it, and give its path")
        content = self._read(source, folder)
        return StoredImage(source, folder, zlib.crc32(content)), _decode(content, f"the image {source}")

    def reopen(self, image: StoredImage) -> "Image":
        return _decode(self.content_of(image), f"the image {image.path}")

    def content_of(self, image: StoredImage) -> bytes:
        content = self._read(image.path, image.folder) if image.path else image.content
        if zlib.crc32(content) != image.checksum:
            raise DataError(f"the image {image.path} has changed since the job read its data; restore it")
        return content

    def _read(self, path: str, folder: str) -> bytes:
        beside = [os.path.normpath(os.path.join(self._root, folder))] if folder else []
        folders = [self._image_folder] if self._image_folder else list(dict.fromkeys([*beside, os.getcwd()]))
        # Windows writes backslashes, and macOS composes accents in its own way.
        spellings = [os.path.expanduser(path), *(normalize(form, path.replace("\\", "/")) for form in ("NFC", "NFD"))]
        found = next(filter(os.path.exists, (os.path.join(f, each) for f in folders for each in spellings)), None)
        if found is None:
            shown = path if len(path) < 300 else brief(path)
            where = f" in {' or '.join(folders)}; vision.image_folder says where relative paths begin"
            raise DataError(f"there is no image {shown}{'' if os.path.isabs(path) else where}")
        try:
            if not stat.S_ISREG(os.stat(found).st_mode):  # reading a pipe or a device might never end
                raise DataError(f"the image {path} is not a file")
            with open(found, "rb") as file:
                return file.read(min(os.fstat(file.fileno()).st_size, MAX_BYTES) + 1)
        except OSError as error:
            raise DataError(f"the image {path} cannot be read: {error.strerror}") from None


def _from_base64(text: str) -> bytes:
    digits = "".join(unquote(text.rpartition(",")[2]).split())
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars="-_", validate=True)
    except ValueError:
        raise DataError(f"the image {brief(text)} is not valid base64") from None


def _decode(content: bytes, name: str) -> "Image":
    """Returns the image as a viewer shows it: upright, in 8-bit RGB, on white. Of several frames it takes the first."""
    from PIL import Image, ImageOps

    if len(content) > MAX_BYTES:
        raise DataError(f"{name} is larger than the limit of {MAX_BYTES / 1e6:g} MB; scale it down")
    too_many = DataError(f"{name} has more pixels than the limit of {MAX_PIXELS:,}; scale it down")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(content), formats=_FORMATS)  # which reads only the header
        if image.width * image.height > MAX_PIXELS:
            raise too_many
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            size = f"{image.width} x {image.height}"
            raise DataError(f"{name} is {size}, beyond the limit of {MAX_ASPECT_RATIO} on the aspect ratio; pad it")
        upright = ImageOps.exif_transpose(image)
    except DataError:
        raise
    except Image.DecompressionBombError:
        raise too_many from None
    except Image.UnidentifiedImageError:
        raise DataError(f"{name} {_why_unknown(content)}") from None
    except Exception as error:  # each format has a decoder, with errors of its own
        raise DataError(f"{name} is broken: {first_line(error)}") from None
    if upright.mode.startswith("I;16"):  # `convert` would clip it to white
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    elif upright.mode in ("I", "F"):
        raise DataError(f"{name} has 32-bit values, whose range is not known; save it with 8 or 16 bits")
    if upright.has_transparency_data:
        upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
    return upright.convert("RGB")


def _why_unknown(content: bytes) -> str:
    if not content:
        return "is empty"
    if content.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer; run `git lfs pull`"
    return f"is broken, or in none of the formats {', '.join(_FORMATS)}"
