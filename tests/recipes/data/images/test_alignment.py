import io
import math

import numpy as np
import pytest
from PIL import ExifTags, Image

from fulgurite.data.alignment import ARCFACE_TEMPLATE, arcface_template, estimate_similarity, landmark_problem
from fulgurite.data.images.decode import UnreadableImageError
from fulgurite.recipes.data.images.resized import decode_aligned


def umeyama(source, target):
    centred, goal = source - source.mean(0), target - target.mean(0)
    u, singular, vt = np.linalg.svd(goal.T @ centred)
    signs = np.array([1, np.sign(np.linalg.det(u @ vt))])
    linear = (singular @ signs) / (centred**2).sum() * (u * signs) @ vt
    return np.column_stack([linear, target.mean(0) - linear @ source.mean(0)])


def warp_by_loops(pixels, matrix, size):
    inverse, crop = np.linalg.inv(np.vstack([matrix, [0, 0, 1]])), np.zeros((*size, 3))
    for row, column in np.ndindex(size):
        x, y, _ = inverse @ (column, row, 1)
        for i in (math.floor(y), math.floor(y) + 1):
            for j in (math.floor(x), math.floor(x) + 1):
                if 0 <= i < pixels.shape[0] and 0 <= j < pixels.shape[1]:
                    crop[row, column] += (1 - abs(y - i)) * (1 - abs(x - j)) * pixels[i, j]
    return crop


def face_at(centre, zoom=1.0, degrees=0.0, seed=0):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    shape = ARCFACE_TEMPLATE - (56, 72) + np.random.default_rng(seed).normal(0, 2, (5, 2))
    return zoom * shape @ np.array([[cos, sin], [-sin, cos]]) + centre


def noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def png(pixels, orientation=1):
    file, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(file, "PNG", exif=exif)
    return file


def test_the_fit_is_umeyamas_also_where_a_reflection_would_be_closer():
    for points in np.random.default_rng(0).uniform(-50, 3000, (200, 5, 2)):
        target = arcface_template((112, 112))
        np.testing.assert_allclose(estimate_similarity(points, target), umeyama(points, target), atol=1e-9)


@pytest.mark.parametrize(
    ("size", "left_eye"),
    [
        ((112, 112), (38.2946, 51.6963)),
        ((112, 96), (30.2946, 51.6963)),
        ((224, 224), (76.5892, 103.3926)),
        ((256, 256), (92.5892, 103.3926)),
        ((56, 100), (41.1473, 25.84815)),
    ],
)
def test_the_template_at_other_sizes(size, left_eye):
    np.testing.assert_allclose(arcface_template(size)[0], left_eye, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "points", "size"),
    [
        ((131, 307), face_at((240, 70), 0.8, 25), (112, 112)),
        ((307, 131), face_at((40, 250), 1.7, -40), (112, 96)),  # leaves the photo
        ((90, 61), face_at((30, 45), 0.4, 170), (37, 53)),
    ],
)
def test_the_crop_is_a_bilinear_warp(shape, points, size):
    pixels = noise(*shape)
    crop = decode_aligned(png(pixels), points, size)
    error = abs(crop - warp_by_loops(pixels, umeyama(points, arcface_template(size)), size))
    assert crop.dtype == np.uint8
    assert error.max() < 8.5 and error.mean() < 1  # OpenCV 4 rounds each coordinate to 1/32 pixel


def test_a_face_on_the_template_stays_as_it_is():
    pixels = noise(140, 200)
    crop = decode_aligned(png(pixels), ARCFACE_TEMPLATE + np.array([70, 9]))
    np.testing.assert_array_equal(crop, pixels[9:121, 70:182])


def test_points_are_those_of_the_upright_photo():
    upright, points = noise(150, 130), face_at((60, 80))
    stored = png(np.rot90(upright), orientation=6)
    np.testing.assert_array_equal(decode_aligned(stored, points), decode_aligned(png(upright), points))
    with pytest.raises(UnreadableImageError, match="before it was turned"):
        decode_aligned(stored, np.column_stack([points[:, 1], 129 - points[:, 0]]))


def test_heads_in_any_usual_pose_are_accepted():
    rng = np.random.default_rng(0)
    head = np.column_stack([ARCFACE_TEMPLATE - (56, 72), [0, 0, 20, 4, 4]])
    for yaw, pitch in np.radians(rng.uniform((-85, -35), (85, 35), (1000, 2))):
        x, y, depth = head.T
        x, depth = x * np.cos(yaw) + depth * np.sin(yaw), depth * np.cos(yaw) - x * np.sin(yaw)
        seen = np.column_stack([x, y * np.cos(pitch) + depth * np.sin(pitch)])
        assert landmark_problem(seen + rng.normal(100, 1.5, (5, 2))) is None, np.degrees([yaw, pitch])


@pytest.mark.parametrize(
    ("points", "words"),
    [
        (np.full((5, 2), np.nan), "missing"),
        (np.full((5, 2), -1), "one point"),
        (face_at((60, 80)) / 150, "not pixels"),
        (face_at((60, 80))[:, ::-1], "x and y, swapped"),
        (face_at((60, 80))[[1, 0, 2, 3, 4]], "eyes swapped"),
        (face_at((60, 80)).T.reshape(5, 2), "x1 … x5 y1 … y5"),
        (np.arange(10).reshape(5, 2) * 9, "one line"),
        (face_at((200, 80)), "outside it, at 130 pixels wide and 150 high"),
    ],
)
def test_points_that_are_no_face_in_the_photo(points, words):
    with pytest.raises(UnreadableImageError, match=words):
        decode_aligned(png(noise(150, 130)), points)
