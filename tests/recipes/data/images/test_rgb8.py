"""Transparency, samples of over 8 bits and undecoded kinds, on every way from a file to a model."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image

from fulgurite.data.images.decode import UnreadableImageError, decode_upright, upright_size
from fulgurite.recipes.data.images.convert import to_rgb_array
from fulgurite.recipes.data.images.resized import decode_image
from fulgurite.recipes.data.images.sizes import ImageSizes
from fulgurite.recipes.data.sources.files import ImageFiles
from fulgurite.recipes.face.commands.encoding import Encoder

from ..folders import write_lfs_pointer

SIZE = (16, 20)
RAMP = np.linspace(0, 1, 320).reshape(SIZE)
COLOURS = np.dstack([RAMP, RAMP[::-1] / 2, RAMP[:, ::-1]])
INK = np.tri(*SIZE, dtype=bool)
SIZES = ImageSizes(SIZE, SIZE, "stretch")


def shown(path):
    """What training sees, once the detector, predict and pack are found to see the same."""
    pixels = decode_image(str(path), SIZE)
    packed = Encoder(SIZE, "stretch", None, 0).encode(ImageFiles(path.parent, [(path.name, "a")]), None, 0)
    assert upright_size(path) == SIZE
    for other in (decode_upright(path), to_rgb_array(path.read_bytes(), SIZES, None)):
        assert np.array_equal(other, pixels)
    by_another_program = cv2.imdecode(np.frombuffer(packed, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
    assert np.array_equal(by_another_program, pixels)
    return pixels.astype(int)


def write(path, samples):
    assert cv2.imwrite(
        str(path), samples[..., [2, 1, 0, 3][: samples.shape[2]]] if samples.ndim == 3 else samples
    )
    return path


def is_near(pixels, shares):
    return abs(pixels - np.atleast_3d(shares) * 255).max() <= 1.5


@pytest.mark.parametrize("form", ["RGBA.png", "LA.png", "RGBA.tif", "RGBA.webp", "P.png", "P.gif", "RGB.png"])
def test_black_ink_lies_on_white(form, tmp_path):
    mode, path = form.split(".")[0], tmp_path / form
    if mode.endswith("A"):
        ink = np.dstack([np.zeros((*SIZE, 3), np.uint8), INK * np.uint8(255)])
        Image.fromarray(ink).convert(mode).save(path, lossless=True)
    else:
        image = Image.fromarray(~INK * np.uint8(9)).convert(mode)
        image.save(path, transparency=9 if mode == "P" else (9, 9, 9))
    assert is_near(shown(path), ~INK)
    with Image.open(path) as image:
        assert is_near(to_rgb_array(image, SIZES, None), ~INK)


def test_half_transparent_colours_blend_and_white_ink_lies_on_black(tmp_path):
    for samples, wanted in [
        (np.dstack([COLOURS, RAMP]), COLOURS * RAMP[..., None] + 1 - RAMP[..., None]),
        (np.dstack([np.ones((*SIZE, 3)), INK]), INK),
    ]:
        for dtype in (np.uint8, np.uint16):
            array = (samples * np.iinfo(dtype).max).round().astype(dtype)
            pixels = shown(write(tmp_path / "a.png", array))
            assert is_near(pixels, wanted)
            assert np.array_equal(to_rgb_array(array, SIZES, None), pixels)
            assert np.array_equal(to_rgb_array(array[..., [2, 1, 0, 3]], SIZES, None, bgr=True), pixels)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm"])
@pytest.mark.parametrize("image", [RAMP, COLOURS], ids=["grey", "colour"])
@pytest.mark.parametrize(("black", "white"), [(0, 1023), (0, 4095), (0, 65535), (7700, 7900), (30000, 42000)])
def test_16_bits_keep_their_contrast(black, white, image, suffix, tmp_path):
    samples = (black + image * (white - black)).round().astype(np.uint16)
    pixels = shown(path := write(tmp_path / f"a{suffix}", samples))
    assert is_near(pixels, image)
    with Image.open(path) as image:
        assert np.array_equal(to_rgb_array(image, SIZES, None), pixels)
    assert np.array_equal(to_rgb_array(samples, SIZES, None), pixels)


@pytest.mark.parametrize("white", [4095, 65535])
def test_a_well_exposed_image_keeps_its_brightness(white, tmp_path):
    image = 0.2 + 0.6 * RAMP
    assert is_near(shown(write(tmp_path / "a.png", (image * white).astype(np.uint16))), image)


def test_a_dim_8_bit_image_saved_in_16_stays_dim(tmp_path):
    levels = (RAMP * 40).astype(np.uint16)
    assert (shown(write(tmp_path / "a.png", levels * 257)) == levels[..., None]).all()


def test_dead_and_hot_pixels_do_not_flatten_a_frame_and_a_small_warm_object_is_not_clipped(tmp_path):
    frame = (7700 + RAMP * 100).round().astype(np.uint16)
    frame[3:6, 3:6], frame[9, 9], frame[12, 15] = 8100, 0, 65535
    assert is_near(shown(write(tmp_path / "a.png", frame)), ((frame - 7700.0) / 400).clip(0, 1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("image", [RAMP, COLOURS], ids=["grey", "colour"])
@pytest.mark.parametrize(("black", "white"), [(0, 1), (0, 255), (-1000, 3000), (293.1, 295.6), (0, 1e-8)])
def test_float_tiffs(black, white, image, dtype, tmp_path):
    samples = (black + image * (white - black)).astype(dtype)
    samples[0, 0] = np.where(image[0, 0] == 0, np.nan, samples[0, 0])
    path = tmp_path / "a.tif"
    cv2.imwrite(str(path), np.atleast_3d(samples)[..., ::-1], [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    assert is_near(shown(path), image)


def test_signed_and_inverted_x_rays(tmp_path):
    assert is_near(shown(write(tmp_path / "ct.tif", (RAMP * 3000 - 1000).astype(np.int16))), RAMP)
    for dtype in (np.uint16, np.float32):
        Image.fromarray((RAMP * 4095).astype(dtype)).save(tmp_path / "film.tif", tiffinfo={262: 0})
        assert is_near(shown(tmp_path / "film.tif"), 1 - RAMP)


def test_a_16_bit_colour_png_and_an_avif_are_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    on_its_side = np.rot90(COLOURS)
    Image.fromarray((on_its_side * 255).astype(np.uint8)).save(
        tmp_path / "a.avif", exif=exif.tobytes(), quality=100, subsampling="4:4:4"
    )
    assert abs(shown(tmp_path / "a.avif") - COLOURS * 255).max() < 5
    Image.new("L", (1, 1)).save(holder := io.BytesIO(), "PNG", exif=exif)
    chunk = holder.getvalue()[33 : holder.getvalue().index(b"IDAT") - 4]
    data = write(tmp_path / "a.png", (on_its_side * 4095).astype(np.uint16)).read_bytes()
    (tmp_path / "a.png").write_bytes(data[:33] + chunk + data[33:])
    assert is_near(shown(tmp_path / "a.png"), COLOURS)


def test_files_that_are_not_decoded_say_what_to_do(tmp_path):
    (tmp_path / "a.jxl").write_bytes(b"\xff\x0a" + bytes(40))
    Image.new("RGB", (4, 4)).save(tmp_path / "a.NEF", "TIFF")
    write_lfs_pointer(tmp_path / "a.jpg")
    for name, cure in [("a.jxl", "Save a JPEG"), ("a.NEF", "RAW file"), ("a.jpg", "git lfs pull")]:
        with pytest.raises(UnreadableImageError, match=cure):
            decode_image(str(tmp_path / name), SIZE)


def test_heic_is_read_with_its_plugin_and_else_names_it(tmp_path):
    try:
        import pillow_heif
    except ImportError:
        (tmp_path / "a.jpg").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
        with pytest.raises(UnreadableImageError, match="pip install pillow-heif"):
            decode_image(str(tmp_path / "a.jpg"), SIZE)
    else:
        image = Image.fromarray((COLOURS * 255).astype(np.uint8))
        pillow_heif.from_pillow(image).save(tmp_path / "a.heic", quality=-1, chroma=444)
        assert abs(shown(tmp_path / "a.heic") - COLOURS * 255).max() < 5


def test_a_12_bit_colour_jpeg_2000_keeps_its_contrast(tmp_path):
    ramp = np.linspace(0, 4095, 64 * 48).reshape(64, 48).astype(np.uint16)
    cv2.imwrite(file := str(tmp_path / "a.jp2"), np.dstack([ramp, ramp // 2, ramp // 4]))
    corner = np.asarray(decode_upright(file))[-1, -1]
    assert corner.tolist() == pytest.approx([64, 127, 255], abs=2)
