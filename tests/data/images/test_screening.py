import contextlib
import io
import struct
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fulgurite.data.images.decode import UnreadableImageError, upright_size
from fulgurite.data.images.jpeg import plain_jpeg
from fulgurite.data.images.screening import screen_image

from .samples import DAMAGED, JPEG, PLAIN, UNUSUAL, by_pillow, claiming, photo, saved


@pytest.mark.parametrize("name", PLAIN | UNUSUAL)
def test_only_plain_jpegs_are_left_to_the_gpu(name):
    image = screen_image(file := (PLAIN | UNUSUAL)[name], for_gpu=True)
    assert (image.pixels is None) == (name in PLAIN)
    assert (image.height, image.width) == by_pillow(file).shape[1:]
    assert screen_image(file, for_gpu=False).pixels is not None


@pytest.mark.parametrize("name", ["junk after", "two pictures"])
def test_the_gpu_gets_nothing_past_the_first_picture(name):
    file = screen_image(PLAIN[name], for_gpu=True).file
    assert file.index(b"\xff\xd9") == len(file) - 2


@pytest.mark.parametrize("for_gpu", [False, True])
@pytest.mark.parametrize("reason", DAMAGED)
def test_a_damaged_file_gives_its_reason(reason, for_gpu):
    with pytest.raises(UnreadableImageError, match=reason):
        screen_image(DAMAGED[reason], for_gpu=for_gpu)


def test_a_png_too_short_for_its_size_is_refused_and_blank_files_are_not():
    png = saved(photo(), "PNG")
    header = b"IHDR" + struct.pack(">II", 12000, 12000) + png[24:29]
    with pytest.raises(UnreadableImageError, match="claims 12000×12000"):
        screen_image(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    for kind in ("PNG", "JPEG"):
        blank = saved(Image.new("1", (4100, 4100)), kind, optimize=True)
        assert upright_size(io.BytesIO(blank)) == (4100, 4100)


def test_a_raw_file_is_known_by_its_name():
    with pytest.raises(UnreadableImageError, match="RAW file"):
        screen_image(saved(photo(), "TIFF"), "a.NEF")


@pytest.mark.parametrize(
    ("marker", "offset", "value"),
    [
        (b"\xff\xc4", 5, 3),  # three codes of one bit
        (b"\xff\xc4", 21, 99),  # a difference of 99 bits
        (b"\xff\xc4", 4, 2),  # a third table
        (b"\xff\xc0", 4, 12),  # bits
        (b"\xff\xc0", 11, 0x41),  # 4:1:1
        (b"\xff\xc0", 12, 3),  # a table that is not there
        (b"\xff\xda", 6, 0x22),  # the same
        (b"\xff\xda", 12, 5),  # only some coefficients
    ],
)
def test_an_unsound_header_is_not_plain(marker, offset, value):
    data = bytearray(JPEG)
    data[JPEG.index(marker) + offset] = value
    assert plain_jpeg(bytes(data)) is None


def test_neither_is_a_file_that_is_cut_anywhere_or_too_short_for_its_size():
    assert not any(plain_jpeg(JPEG[:length]) for length in range(len(JPEG)))
    assert plain_jpeg(claiming(2000, 2000)) is None


@settings(max_examples=100)
@given(st.integers(0, JPEG.index(b"\xff\xda") + 14), st.binary(max_size=3))
def test_damage_gives_an_image_or_our_error(offset, junk):
    with contextlib.suppress(UnreadableImageError):
        assert screen_image(JPEG[:offset] + junk + JPEG[offset + 1 :], for_gpu=True).height > 0
