import numpy as np
import pytest
from PIL import Image

from fulgurite.data.alignment import ARCFACE_TEMPLATE, align_face
from fulgurite.recipes.data.faces import detection, yunet
from fulgurite.recipes.data.faces.aligned import find_and_choose
from fulgurite.recipes.data.faces.choice import agreement, choose_face
from fulgurite.recipes.data.faces.crops import crop_face, decode_face
from fulgurite.recipes.data.faces.detection import Face, detect_faces, find_faces
from fulgurite.recipes.data.sources.layouts import find_images

from .stand_in import blue_of, photo, save

SIZE = (112, 112)
pytestmark = pytest.mark.usefixtures("detector")


def test_small_and_huge_faces_of_a_large_photo_are_each_found_once():
    faces = detect_faces(photo((2700, 100, 45, 0), (100, 50, 900, 0), (1500, 700, 200, 0), size=(3000, 1000)))
    expected = np.array([[100, 50, 1000, 950], [1500, 700, 1700, 900], [2700, 100, 2745, 145]])
    assert (abs([face.box for face in faces] - expected).max(1) <= [20, 5, 2]).all()


@pytest.mark.parametrize("angle", [0, 90, 180, 270])
def test_a_photo_that_was_saved_turned_gives_an_upright_crop(angle):
    image = photo((110, 20, 60, 77)).rotate(angle, expand=True)
    (face,) = detect_faces(image)
    assert blue_of(crop_face(image, face.points, SIZE)) == 77


def test_a_face_that_fills_its_photo_is_found():
    (face,) = detect_faces(photo((0, 0, 400, 0), size=(400, 400)))
    assert face.box == pytest.approx([0, 0, 400, 400], abs=8)


def test_faces_are_in_the_upright_photo_and_a_large_jpeg_is_cut_from_its_draft(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    image = photo((900, 100, 600, 128), size=(1601, 803)).rotate(90, expand=True)
    (face,) = find_faces(file := save(image, tmp_path / "a.jpg", exif=exif))
    assert face.box == pytest.approx([900, 100, 1500, 700], abs=12)
    assert blue_of(decode_face(file, face.points, (28, 28))) == pytest.approx(128, abs=4)


def test_a_crop_is_insightfaces_but_averages_a_large_face():
    noise = np.random.default_rng(0).integers(0, 256, (700, 800, 3), np.uint8)
    points = ARCFACE_TEMPLATE.astype(float) * 1.2 + (-9, 30)
    crop = crop_face(Image.fromarray(noise), points, SIZE)
    assert abs(crop.astype(int) - align_face(noise, points, SIZE)).mean() < 0.1
    assert crop_face(Image.fromarray(noise), ARCFACE_TEMPLATE * 6 + 9, SIZE).std() < 15


def test_faces_are_found_once_for_each_content(detector, tmp_path):
    file = save(photo((10, 20, 60, 0)), tmp_path / "a.png")
    (first,), calls = find_faces(file), detector.calls
    (again,) = find_faces(file.read_bytes())
    assert detector.calls == calls
    assert (first.points == again.points).all()
    next((tmp_path / "cache").rglob("*.npy")).write_bytes(b"damaged")
    assert (find_faces(file)[0].box == first.box).all()
    assert find_faces(save(photo(), file)) == []


@pytest.mark.parametrize(("side", "left"), [(44, 80), (70, 0)])
def test_the_central_face_is_chosen_unless_another_is_much_larger(side, left):
    face = choose_face(detect_faces(photo((80, 55, 40, 0), (0, 0, side, 0))), (150, 200))
    assert face.box[0] == pytest.approx(left, abs=2)


def test_a_persons_other_photos_outweigh_a_larger_stranger(tmp_path):
    root = tmp_path / "people"
    save(photo((10, 10, 50, 200)), root / "ann" / "0.png")
    save(photo(), root / "ann" / "1.png")
    (root / "ann" / "2.png").write_bytes(b"no image")
    for name in ("ann", "bob"):
        save(photo((5, 5, 40, 200), (70, 40, 80, 20)), root / name / "3.png")

    def embed(crops):
        return np.eye(2)[[int(blue_of(crop) > 100) for crop in crops]]

    def chosen(aligned):
        return [blue_of(aligned.read(index, SIZE, "stretch")) for index in range(len(aligned))]

    aligned = find_and_choose(files := find_images(root), 0, SIZE, embed)
    assert (chosen(aligned), aligned.indices.tolist()) == ([200, 200, 20], [0, 3, 4])
    assert (aligned.faceless, list(aligned.unreadable)) == (["ann/1.png"], ["ann/2.png"])
    assert chosen(find_and_choose(files, 0, SIZE, embed, by_person=False)) == [200, 20, 20]
    bob = aligned.select(aligned.labels == 1)
    assert (bob.class_names, bob.name(0), chosen(bob)) == (["bob"], "bob/3.png", [20])


def test_without_a_model_thumbnails_settle_a_close_call(tmp_path):
    save(photo((10, 10, 50, 255)), tmp_path / "people/ann/0.png")
    save(photo((20, 50, 50, 255), (129, 50, 52, 0)), tmp_path / "people/ann/1.png")
    aligned = find_and_choose(find_images(tmp_path / "people"), 0, SIZE)
    assert blue_of(aligned.read(1, SIZE, "stretch")) == 255


def test_thumbnails_know_a_face_in_another_light_and_in_the_mirror():
    ramp = np.linspace(0, 180, 112)[:, None, None]
    ann, bob = np.random.default_rng(0).uniform(0, 60, (2, 14, 14, 1)).repeat(8, 1).repeat(8, 2).repeat(3, 3)
    photos = [[ann + ramp / 4], [ann[:, ::-1] + ramp[::-1] / 4, bob + ramp / 4]]
    _, gains = agreement((np.array(crops, np.uint8) for crops in photos), 8, None)
    assert gains[0] > gains[1] + 0.1


def test_a_face_whose_surroundings_are_too_large_for_pillow_is_found(monkeypatch):
    image = photo((10, 10, 580, 0), size=(600, 600))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 600 * 600)
    (face,) = detect_faces(image)
    assert abs(face.box - [10, 10, 590, 590]).max() < 15


def test_a_doubtful_upright_face_does_not_hide_a_clear_one_that_is_turned(detector, monkeypatch):
    def fussy(pixels):  # sees only upright faces, and doubts the blue one
        rows = detector(pixels)
        rows = rows[rows[:, 14] > 0.9]
        x, y = (rows[:, :2] + rows[:, 2:4] / 2).astype(int).T
        rows[pixels[y, x, 2] > 100, 14] = 0.72
        return rows

    monkeypatch.setattr(yunet, "detector", lambda: fussy)
    image = photo((20, 20, 80, 0), size=(300, 300)).rotate(90)
    image.paste(photo((0, 0, 40, 200), size=(40, 40)), (230, 30))
    assert [blue_of(crop_face(image, face.points, SIZE)) for face in detect_faces(image)] == [0, 200]


def test_a_doubtful_face_within_a_turned_one_gives_way_to_it(monkeypatch):
    def face(left, side, score, turn):
        return Face(np.array([left, left, left + side, left + side]), ARCFACE_TEMPLATE @ turn, score)

    mouth, whole = face(70, 45, 0.7, np.eye(2)), face(50, 100, 0.92, [[0, 1], [-1, 0]])
    monkeypatch.setattr(detection, "_scan", lambda _, q: [detection.centre_and_side((mouth, whole)[q])])
    monkeypatch.setattr(
        detection, "_look_closely", lambda _, centre, side, *__: whole if side > 50 else mouth
    )
    assert [each.score for each in detect_faces(photo())] == [0.92]
