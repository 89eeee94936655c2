import numpy as np
import pytest
from PIL import Image

from fulgurite.data.images.decode import decode_upright

from .sets import BOX, TRAIN, VAL, read, write, write_voc, xml


@pytest.fixture
def annotate(tmp_path):
    """Give the validation photo, which is 23 high and 41 wide, one box and a size."""
    write_voc(tmp_path, train=TRAIN, val=VAL)

    def annotate(box, size):
        write(tmp_path / "Annotations" / "e.xml", xml([("dog", box)], size))
        found = read(tmp_path)
        return found.val[0], " ".join(found.problems)

    return annotate


@pytest.mark.parametrize(
    ("box", "size", "result", "words"),
    [
        ((6, 4, 42, 34), (46, 82), BOX, "scaled with it"),
        (BOX, (10, 18), BOX, "taken as they are"),
        (BOX, (41, 23), BOX, "gives the size 23×41, but e.jpg is 41×23"),
        (BOX, (0, 0), BOX, ""),
        ((-1, 2, 43, 17), (23, 41), (0, 2, 41, 17), ""),
        ((3, 2, 21, 40), (41, 23), None, "leaves the 41×23 photo"),
        ((21, 2, 3, 17), (23, 41), None, "e.xml, object 1 (dog): its box from (21, 2) to (3, 17) is empty"),
        ((0.1, 0.1, 0.5, 0.9), (23, 41), None, "in shares"),
        ((3, 2, float("nan"), 17), (23, 41), None, "not four numbers"),
        ((3, 2, 21), (23, 41), None, "not four numbers"),
    ],
)
def test_no_box_is_misplaced_in_silence(box, size, result, words, annotate):
    photo, problems = annotate(box, size)
    assert (photo.tags, photo.truth and tuple(photo.truth.boxes[0])) == ((1,), result)
    assert words in problems if words else not problems


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_on_the_stored_pixels_turn_with_the_photo(orientation, annotate, tmp_path):
    pixels, exif = np.zeros((23, 41), np.uint8), Image.Exif()
    pixels[2:17, 3:21], exif[0x0112] = 255, orientation
    Image.fromarray(pixels).save(tmp_path / "JPEGImages" / "e.jpg", "PNG", exif=exif)
    photo, problems = annotate(BOX, (23, 41))
    assert (photo.size, tuple(photo.truth.boxes[0])) == ((41, 23), decode_upright(photo.path).getbbox())
    assert "EXIF" in problems
    photo, problems = annotate(BOX, (41, 23))
    assert (tuple(photo.truth.boxes[0]), problems) == (BOX, "")
