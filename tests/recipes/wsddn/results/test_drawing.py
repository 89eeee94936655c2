import numpy as np
from PIL import Image

from fulgurite.recipes.tracking.boxes import class_colour, draw_boxes
from fulgurite.recipes.wsddn.results import drawing

from .records import detections, photo

AWKWARD = ["$\\frac{$", "two\nlines", "貓 \udcff" * 30]


def extent(picture, colour):
    """x1, y1, x2, y2 around the pixels of one colour."""
    rows, columns = np.nonzero((np.asarray(picture) == colour).all(2))
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


def test_a_large_turned_photo_is_reduced_upright_with_its_boxes(tmp_path):
    stored = Image.new("RGB", (640, 1280))
    stored.paste("white", (100, 880, 300, 1080))
    exif = Image.Exif()
    exif[274] = 6  # turn clockwise to view
    stored.save(tmp_path / "a.jpg", exif=exif)
    box = [200, 100, 400, 300]
    photos = [photo([1], [box], tmp_path / "a.jpg", (640, 1280)), photo(path=tmp_path / "gone.jpg")]
    found = [detections((2, 0.75, box), (0, 0.25, box))] * 2
    (overlay,) = drawing.examples(AWKWARD, photos, found, np.float32([0.5] * 3))
    corners = [50, 25, 100, 75]
    assert overlay.layers == {
        "found": [(corners, 2, AWKWARD[2], 0.75)],
        "annotated": [(corners, 1, AWKWARD[1], None)],
    }
    assert extent(np.asarray(overlay.image)[:160] > 127, True).tolist() == corners
    assert class_colour(2) in {colour for _, colour in drawing.detection_sheet([overlay]).getcolors(2**24)}


def test_boxes_are_outlined_in_place_and_may_be_empty():
    image = Image.new("RGB", (190, 70))
    draw_boxes(image, [drawing.Box([5, 5, 5, 5], 1, AWKWARD[0]), drawing.Box([40, 30, 150, 61], 0, "a")])
    assert (extent(np.asarray(image)[30:], class_colour(0)) == [40, 0, 150, 31]).all()


def test_the_best_and_worst_weights_get_their_colours():
    images = [Image.new("RGB", (80, 40), (77, 77, 77)), Image.new("RGB", (5, 9))]
    boxes = [np.float32([[1, 2, 11, 32], [0, 0, 80, 40], [30, 5, 70, 15]]), np.zeros((0, 4))]
    tiles = list(map(drawing.weight_tile, images, boxes, [np.float32([-1, 0, 0.5]), np.zeros(0)]))
    sheet = drawing.sheet("Weights", tiles, AWKWARD[:2])
    corner = np.tile(extent(np.asarray(sheet)[100:300, :330], 77)[:2] + np.array([0, 100]), 2)
    assert (extent(sheet, drawing.WORST) - corner == 4 * boxes[0][0]).all()
    assert (extent(sheet, drawing.BEST) - corner == 4 * boxes[0][2]).all()


def test_a_map_is_stretched_over_its_image():
    values = np.zeros((2, 5))
    cold = np.asarray(
        drawing.sheet("Maps", [drawing.map_tile(Image.new("RGB", (80, 40)), values)], AWKWARD[:1])
    )
    values[1, 3] = 1
    hot = np.asarray(
        drawing.sheet("Maps", [drawing.map_tile(Image.new("RGB", (80, 40)), values)], AWKWARD[:1])
    )
    left, top, right, bottom = extent(cold, cold[300, 100])
    x1, y1, x2, y2 = extent(hot.sum(2, keepdims=True) - cold.sum(2, keepdims=True) > 330, True)
    assert (right - left, bottom - top) == (320, 160)
    assert left + 192 <= x1 < x2 <= left + 256 and top + 80 <= y1 < y2 == bottom
