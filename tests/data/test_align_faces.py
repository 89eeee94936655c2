import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from fulgurite.data import align_faces
from fulgurite.data.alignment import ARCFACE_TEMPLATE
from fulgurite.recipes.data.images.resized import decode_aligned

from ..recipes.data.images.test_alignment import face_at, noise, png

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PHOTO = noise(140, 200)
FACES = np.stack([face_at((60, 70), 0.8, 25), face_at((150, 60), 1.3, -10)])


def chw(array):
    return torch.tensor(array).movedim(-1, -3)


@pytest.mark.parametrize(
    "images",
    [
        np.stack([PHOTO] * 2),
        chw(np.stack([PHOTO] * 2)),
        [Image.fromarray(PHOTO), np.pad(PHOTO, ((0, 9), (0, 30), (0, 0)))],
        (chw(PHOTO).contiguous(), torch.tensor(PHOTO)),
        PHOTO[..., ::-1].copy()[..., ::-1],
        Image.fromarray(PHOTO).convert("RGBA"),
    ],
    ids=["array", "tensor", "list of two sizes", "both layouts", "one array", "one PIL image"],
)
@pytest.mark.parametrize("form", [np.array, torch.tensor, lambda faces: list(torch.tensor(faces))])
def test_every_form_gives_the_crops_that_the_recipes_cut(images, form):
    expected = np.stack([decode_aligned(png(PHOTO), face, (112, 96)) for face in FACES])
    assert_close(align_faces(images, form(FACES), (112, 96)), chw(expected), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_face_on_the_template_keeps_its_pixels_dtype_and_device(dtype, channels):
    image = chw(PHOTO)[:channels].to(DEVICE, dtype)
    crop = align_faces(image, ARCFACE_TEMPLATE + np.array([70, 9]))
    assert_close(crop, image[:, 9:121, 70:182], rtol=0, atol=0.1)


def test_no_faces_give_an_empty_batch():
    assert align_faces([], []).shape == align_faces(PHOTO, np.empty((0, 5, 2))).shape == (0, 3, 112, 112)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([PHOTO] * 3, FACES), "3 images, but landmarks for 2"),
        ((PHOTO, FACES.reshape(2, 10)), r"\[N, 5, 2\]"),
        ((PHOTO, [FACES[0], FACES[1] / 200]), "face 1 .* not pixels"),
        ((PHOTO, FACES + 300), "face 0 .* outside it"),
        (([PHOTO, PHOTO / 255], FACES), "must agree"),
        ((PHOTO[..., :2], FACES), "1, 3 or 4 channels"),
        ((PHOTO.astype(int), FACES), "uint8 or floating point"),
        (("a.jpg", FACES), "not a str"),
        ((PHOTO, FACES, 0), "size must be"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        align_faces(*arguments)
