"""Images as a record stores them. A window holds them encoded, which takes a hundredth of the room."""

import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..base import describe
from .documents import BadRecordError, MisfitError

MOST_PIXELS = 1 << 26
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow would hand some others to outside programs.


class StoredImage(NamedTuple):
    data: bytes
    size: tuple[int, int]  # width and height

    def pixels(self, size: tuple[int, int] | None = None) -> np.ndarray:
        """RGB bytes of `[height, width, 3]`, resized to this width and height if they are given."""
        from PIL import Image

        image = _open(self.data).convert("RGB")
        return np.array(image.resize(size, Image.Resampling.BICUBIC) if size else image)


def _open(data: bytes) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(data), formats=_FORMATS)


def images_of(value: Any) -> list[StoredImage]:
    """From bytes, Hugging Face's `{bytes, path}`, null, or a list of these."""
    if isinstance(value, list | tuple):
        return [image for each in value for image in images_of(each)]
    if isinstance(value, Mapping) and "bytes" in value:
        value = value["bytes"] or value.get("path") or value["bytes"]
    if not isinstance(value, bytes | str | None):
        raise MisfitError(f"has a {type(value).__name__} in the place of an image's bytes. Check the image column")
    if isinstance(value, str) and value:
        raise MisfitError("has a path or text in the place of an image. Store its bytes; audio and video are not read")
    if value is None:
        return []
    if isinstance(value, str) or not value:  # A tf.train.Example gives empty bytes as text.
        raise BadRecordError("has an image of 0 bytes. For no image, store null or an empty list")
    return [_checked(value)]


def _checked(data: bytes) -> StoredImage:
    """It is decoded once now, since a record can no longer be left out when its step has been planned."""
    from PIL import Image

    try:
        size = (image := _open(data)).size
        if size[0] * size[1] <= MOST_PIXELS:
            image.draft("RGB", (1, 1))  # A JPEG is then parsed whole, but decoded at an eighth of its size.
            image.convert("RGB")
            return StoredImage(data, size)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        pass
    except Image.UnidentifiedImageError:
        raise BadRecordError(f"has an image that is damaged, or none of {', '.join(_FORMATS)}") from None
    except Exception as error:
        raise BadRecordError(f"has a damaged image ({describe(error)})") from None
    raise BadRecordError(f"has an image of more than the limit of {MOST_PIXELS:,} pixels")
