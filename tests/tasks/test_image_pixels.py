"""An image gives the pixels that a viewer shows."""

import io

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from input_pipeline._src.rows.documents import BadRecordError
from input_pipeline._src.tasks.images import images_of

# Six patches of grey, which survive lossy formats.
UPRIGHT = np.array([[0, 50, 100], [150, 200, 250]], np.uint8).repeat(16, 0).repeat(16, 1)
AS_STORED = {  # by the EXIF standard's table of where row 0 and column 0 lie
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.T,
    6: UPRIGHT.T[::-1],
    7: UPRIGHT.T[::-1, ::-1],
    8: UPRIGHT.T[:, ::-1],
}


def stored(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    [found] = images_of(file.getvalue())
    return found


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", AS_STORED)
def test_a_photo_is_upright(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = stored(
        Image.fromarray(AS_STORED[orientation]).convert("RGB"), format, exif=exif, quality=95
    )
    assert image.size == (48, 32)
    assert np.abs(image.pixels()[..., 0].astype(int) - UPRIGHT).max() < 20


def test_damaged_exif_spoils_no_image():
    image = stored(Image.fromarray(UPRIGHT), exif=b"Exif\0\0nonsense")
    assert (image.pixels()[..., 0] == UPRIGHT).all()


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "TIFF")])
def test_black_ink_on_a_clear_page_is_on_white(mode, format):
    ink = np.zeros((1, 3, 4), np.uint8)
    ink[0, :, 3] = 0, 55, 255
    pixels = stored(Image.fromarray(ink).convert(mode), format).pixels()
    assert pixels.tolist() == [[[255] * 3, [200] * 3, [0] * 3]]


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_palettes_transparent_colour_is_white(format):
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([0, 0, 0, 9, 8, 7])
    assert stored(image, format, transparency=0).pixels().tolist() == [[[255, 255, 255], [9, 8, 7]]]


@pytest.mark.parametrize(("dtype", "format"), [("<u2", "PNG"), ("<u2", "TIFF"), (">u2", "TIFF")])
def test_sixteen_bits_are_scaled(dtype, format):
    wide = (UPRIGHT.astype(int) * 257).astype(dtype)
    assert (stored(Image.fromarray(wide), format).pixels() == UPRIGHT[..., None]).all()


def test_floats_have_no_known_range_and_are_refused():
    with pytest.raises(BadRecordError, match="Store 8 or 16 bits"):
        stored(Image.fromarray(np.float32(UPRIGHT / 255)), "TIFF")


def test_large_metadata_spoils_no_png():
    texts = PngImagePlugin.PngInfo()
    texts.add_text("workflow", "x" * 2_000_000, zip=True)
    texts.add_itxt("XML:com.adobe.xmp", "x" * 2_000_000, zip=True)
    image = stored(Image.fromarray(UPRIGHT), pnginfo=texts, icc_profile=bytes(2_000_000))
    assert (image.pixels()[..., 0] == UPRIGHT).all()
