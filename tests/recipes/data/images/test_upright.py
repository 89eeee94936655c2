import numpy as np
import pytest
from PIL import Image, ImageOps

from fulgurite.data.images.decode import UnreadableImageError, decode_upright, upright_size


def write(path, orientation, size=(7, 12)):
    exif = Image.Exif()
    exif[0x0112] = orientation
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    Image.fromarray(pixels).save(path, exif=exif)
    return path


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_header_and_the_pixels_agree_on_what_is_upright(tmp_path, suffix, orientation):
    file = write(tmp_path / f"a.{suffix}", orientation)
    with Image.open(file) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert upright_size(file) == expected.shape[:2] == ((12, 7) if orientation > 4 else (7, 12))
    np.testing.assert_array_equal(decode_upright(file), expected)


@pytest.mark.parametrize(("orientation", "least"), [(1, (20, 70)), (6, (70, 20))])
def test_a_jpeg_is_reduced_to_no_less_than_asked(tmp_path, orientation, least):
    file = write(tmp_path / "a.jpg", orientation, (96, 320))
    assert decode_upright(file, least).size[::-1] == tuple(side // 4 for side in upright_size(file))


def test_the_size_needs_the_header_alone(tmp_path):
    file = tmp_path / "a.png"
    Image.effect_noise((90, 70), 50).save(file)
    file.write_bytes(file.read_bytes()[:300])
    assert upright_size(file) == (70, 90)
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode_upright(file)
    with pytest.raises(UnreadableImageError, match="No such file"):
        upright_size(tmp_path / "b.png")
