"""Images as a record stores them. They stay encoded, which takes a hundredth of the room."""

import io
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..base import describe
from ..rows import BadRecordError, MismatchError

MOST_PIXELS = 1 << 26
# Pillow would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")

_ORIENTATION_TAG = 0x0112
_TURNS = {  # for each EXIF orientation, the `PIL.Image.Transpose` that sets the image upright
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_QUARTER_TURNS = (5, 6, 7, 8)

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_CHUNK = struct.Struct(">I4s")  # the length of its data, and its type
_PNG_CHECKSUM_BYTES = 4
_PNG_METADATA = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
_PNG_EXIF_TEXT = b"Raw profile type exif\0"  # where ImageMagick keeps the orientation


class StoredImage(NamedTuple):
    """An encoded image that is known to decode."""

    data: bytes
    size: tuple[int, int]  # width and height, once it is upright

    def pixels(self, size: tuple[int, int] | None = None) -> np.ndarray:
        """RGB bytes of `[height, width, 3]`, resized to this width and height if they are given.

        The image looks as a viewer shows it: upright, and on white where it is transparent.
        """
        from PIL import Image

        stored = _open(self.data)
        stored.load()
        image = _as_rgb(stored)
        turn = _TURNS.get(_orientation(stored))
        if turn:
            image = image.transpose(Image.Transpose[turn])
        if size:
            image = image.resize(size, Image.Resampling.BICUBIC)
        return np.array(image)


def images_of(value: Any) -> list[StoredImage]:
    """Lists the images in a column's value.

    That may be bytes, Hugging Face's `{bytes, path}`, null, or a list of these.
    """
    if isinstance(value, list | tuple):
        return [image for each in value for image in images_of(each)]
    if isinstance(value, Mapping) and "bytes" in value:
        value = value["bytes"] or value.get("path") or value["bytes"]
    if not isinstance(value, bytes | str | None):
        raise MismatchError(
            f"has a {type(value).__name__} in the place of an image's bytes. Check the image column"
        )
    if isinstance(value, str) and value:
        raise MismatchError(
            "has a path or text in the place of an image. Store its bytes; audio and video are "
            "not read"
        )
    if value is None:
        return []
    if isinstance(value, str) or not value:  # A tf.train.Example gives empty bytes as text.
        raise BadRecordError("has an image of 0 bytes. For no image, store null or an empty list")
    return [_checked(value)]


def _checked(data: bytes) -> StoredImage:
    """Decodes an image once, since its record cannot be left out once its step is planned."""
    from PIL import Image

    too_large = f"has an image of more than the limit of {MOST_PIXELS:,} pixels"
    try:
        image = _open(data)
        width, height = image.size
        if width * height > MOST_PIXELS:
            raise BadRecordError(too_large)
        if image.mode in ("I", "F"):
            raise BadRecordError(
                "has an image of signed or 32-bit values, which have no white. Store 8 or 16 bits"
            )
        # A JPEG is then parsed whole, but decoded at an eighth of its size.
        image.draft("RGB", (1, 1))
        image.convert("RGB")
    except BadRecordError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BadRecordError(too_large) from None
    except Image.UnidentifiedImageError:
        raise BadRecordError(
            f"has an image that is damaged, or none of {', '.join(_FORMATS)}"
        ) from None
    except Exception as error:
        raise BadRecordError(f"has a damaged image ({describe(error)})") from None
    if _orientation(image) in _QUARTER_TURNS:
        return StoredImage(data, (height, width))
    return StoredImage(data, (width, height))


def _open(data: bytes) -> Any:
    from PIL import Image

    if data.startswith(_PNG_SIGNATURE):
        data = _without_png_metadata(data)
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _without_png_metadata(data: bytes) -> bytes:
    """Drops a PNG's texts and colour profile, which change no pixel.

    Pillow refuses those of over 1 MB, and its limit can be raised only for the whole process.
    """
    parts = [_PNG_SIGNATURE]
    start = len(_PNG_SIGNATURE)
    while start + _PNG_CHUNK.size <= len(data):
        length, kind = _PNG_CHUNK.unpack_from(data, start)
        body = start + _PNG_CHUNK.size
        stop = body + length + _PNG_CHECKSUM_BYTES
        if kind not in _PNG_METADATA or data.startswith(_PNG_EXIF_TEXT, body):
            parts.append(data[start:stop])
        start = stop
    return b"".join(parts)


def _orientation(image: Any) -> int:
    """The EXIF orientation of an image that is loaded. Pillow has turned a TIFF by then."""
    try:
        return int(image.getexif().get(_ORIENTATION_TAG, 1))
    except Exception:  # Damaged EXIF is common, and viewers show such an image as it is stored.
        return 1


def _as_rgb(image: Any) -> Any:
    """Eight bits a colour, on white where the image is transparent."""
    from PIL import Image

    if image.mode.startswith("I;16"):  # `convert` would clip these values, and not shrink them.
        values = np.asarray(image)
        grey = (values >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return Image.fromarray(grey).convert("RGB")
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(page, image.convert("RGBA")).convert("RGB")
    return image.convert("RGB")
