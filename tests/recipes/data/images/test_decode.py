import contextlib
import io
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fulgurite.data.images.decode import UnreadableImageError
from fulgurite.recipes.data.images.resized import decode_image

GREY = np.add.outer(np.arange(24) * 6, np.arange(16) * 4).astype(np.uint8)
RGB = np.stack([GREY, 255 - GREY, GREY // 2], axis=2)


def encoded(image, kind, **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def decode(data, size=(24, 16)):
    return decode_image(io.BytesIO(data), size).astype(int)


@pytest.mark.parametrize(
    ("mode", "kind", "tolerance"),
    [
        *(("RGB", kind, 8) for kind in ("JPEG", "WEBP", "AVIF")),
        *(("RGB", kind, 0) for kind in ("BMP", "JPEG2000", "QOI", "TGA")),
        ("CMYK", "JPEG", 8),
        ("RGBA", "PNG", 0),
    ],
)
def test_colour_formats(mode, kind, tolerance):
    data = encoded(Image.fromarray(RGB).convert(mode), kind, quality=95)
    assert np.abs(decode(data) - RGB).max() <= tolerance


@pytest.mark.parametrize("holder", ["exif", "xmp"])
def test_a_jpeg_of_the_wanted_size_is_still_turned(holder):
    exif = Image.Exif()
    exif[0x0112] = 3
    tag = {"exif": exif, "xmp": b'<x tiff:Orientation="3"/>'}[holder]
    turned, plain = (encoded(Image.fromarray(RGB), "JPEG", **options) for options in ({holder: tag}, {}))
    assert (decode(turned) == decode(plain)[::-1, ::-1]).all()


@pytest.mark.parametrize("kind", ["PNG", "PPM", "TIFF"])
@pytest.mark.parametrize("pixels", [GREY, GREY.astype(np.uint16) * 257], ids=["8-bit", "16-bit"])
def test_grey_formats(pixels, kind):
    assert (decode(encoded(Image.fromarray(pixels), kind)) == GREY[..., None]).all()


def test_exif_rotation_is_applied_before_resizing():
    exif = Image.Exif()
    exif[0x0112] = 6
    on_its_side = Image.fromarray(RGB).resize((160, 240)).transpose(Image.Transpose.ROTATE_90)
    assert np.abs(decode(encoded(on_its_side, "JPEG", exif=exif, quality=95)) - RGB).max() <= 8


def test_unreadable_files_give_their_reason(tmp_path):
    huge = bytearray(encoded(Image.fromarray(RGB), "BMP"))
    for side in (12_500, 40_000):  # below and above the size at which Pillow itself objects
        struct.pack_into("<ii", huge, 18, side, side)
        with pytest.raises(UnreadableImageError, match="150,000,000 pixels"):
            decode(huge)
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode(encoded(Image.fromarray(RGB), "JPEG")[:-20])
    with pytest.raises(UnreadableImageError, match="empty"):
        decode(b"")
    with pytest.raises(UnreadableImageError, match="No such file"):
        decode_image(str(tmp_path / "gone.jpg"), (4, 4))


@given(st.sampled_from(["JPEG", "PNG", "WEBP", "PPM"]), st.integers(0, 80), st.binary(max_size=4))
def test_damage_gives_an_image_or_our_error(kind, offset, junk):
    data = encoded(Image.fromarray(RGB), kind)
    with contextlib.suppress(UnreadableImageError):
        assert decode(data[:offset] + junk + data[offset + 2 :], (5, 7)).shape == (5, 7, 3)


@pytest.mark.parametrize(
    ("fit", "white", "grey"),
    [("crop", (20, 20), (30, 50)), ("pad", (10, 10), (15, 50)), ("stretch", (20, 10), (30, 50))],
)
def test_crop_and_pad_keep_a_square_square(fit, white, grey, tmp_path):
    image = Image.new("L", (200, 60), 100)
    image.paste(255, (80, 10, 120, 50))
    image.save(tmp_path / "wide.png")
    pixels = decode_image(str(tmp_path / "wide.png"), (30, 50), fit)[..., 0]
    for level, extent in ((180, white), (50, grey)):
        rows, columns = np.nonzero(pixels > level)
        assert (np.ptp(rows) + 1, np.ptp(columns) + 1) == pytest.approx(extent, abs=1)
        assert (rows.mean(), columns.mean()) == pytest.approx((14.5, 24.5), abs=0.6)


@pytest.mark.parametrize("fit", ["crop", "pad"])
def test_a_sliver_still_gives_pixels(fit, tmp_path):
    Image.new("L", (1, 999), 255).save(tmp_path / "thin.png")
    pixels = decode_image(str(tmp_path / "thin.png"), (7, 5), fit)
    assert pixels.shape == (7, 5, 3) and pixels.max() == 255
