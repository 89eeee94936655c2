"""The built-in set: drawn faces, so that the recipe runs with no download.

A person is a fixed set of traits, each in 0…1. Every photo of them has its own pose, light, clothes,
background and expression, which change the pixels more than the traits do: a network has to learn what
to ignore.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.loading.image_sets import CachedImages

TRAINING_PEOPLE, TRAINING_PHOTOS = 500, 12
UNSEEN_PEOPLE, UNSEEN_PHOTOS = 60, 10
_MAX_DRAWN_SIDE = 48  # larger images are drawn at this size and enlarged
_PEOPLE_AT_ONCE = 20

Draws = Mapping[str, Tensor]


def training_faces(size: tuple[int, int]) -> tuple[list[str], CachedImages]:
    """The people's names, and their photos at ``size`` = (H, W), labelled by person."""
    labels = torch.arange(TRAINING_PEOPLE).repeat_interleave(TRAINING_PHOTOS)
    names = [f"person_{person:03d}" for person in range(TRAINING_PEOPLE)]
    return names, CachedImages(_render_photos(TRAINING_PEOPLE, TRAINING_PHOTOS, size, seed=0), labels)


def unseen_faces(size: tuple[int, int]) -> tuple[list[str], np.ndarray, CachedImages]:
    """Other people's photos: a name and an identity for each, and the photos, labelled 0, 1, 2, …"""
    identities = np.arange(UNSEEN_PEOPLE).repeat(UNSEEN_PHOTOS)
    names = [f"stranger_{who:03d}/{index % UNSEEN_PHOTOS}" for index, who in enumerate(identities)]
    pixels = _render_photos(UNSEEN_PEOPLE, UNSEEN_PHOTOS, size, seed=1)
    return names, identities, CachedImages(pixels, torch.arange(len(names)))


def _render_photos(people: int, photos: int, size: tuple[int, int], seed: int) -> Tensor:
    """uint8 ``[people · photos, H, W, 3]``, one person after another."""
    rng = np.random.default_rng(seed)
    height, width = (min(side, _MAX_DRAWN_SIDE) for side in size)
    pixels = torch.empty(people * photos, *size, 3, dtype=torch.uint8)
    for chunk in pixels.split(_PEOPLE_AT_ONCE * photos):
        person, photo = _draws(rng, len(chunk) // photos, photos), _draws(rng, len(chunk), 1)
        images = _draw_faces(person, photo, height, width)
        images += 0.1 * torch.from_numpy(rng.random(images.shape, np.float32) - 0.5)
        images = F.interpolate(images, size, mode="bilinear")
        chunk.copy_(images.clamp_(0, 1).mul_(255).permute(0, 2, 3, 1))
    return pixels


def _draws(rng: np.random.Generator, count: int, repeats: int) -> Draws:
    """Uniform numbers ``[count · repeats, 1, 1, 1]`` by name, each drawn when it is first asked for."""
    return defaultdict(lambda: torch.from_numpy(rng.random((count, 1, 1, 1), np.float32).repeat(repeats, 0)))


def _between(low: float, high: float, amount: Tensor) -> Tensor:
    return low + (high - low) * amount


def _colour(draws: Draws, name: str) -> Tensor:
    return torch.cat([draws[f"{name} {channel}"] for channel in "rgb"], dim=1)


def _blend(first: tuple[float, ...], second: tuple[float, ...], amount: Tensor) -> Tensor:
    return torch.tensor(first).view(3, 1, 1).lerp(torch.tensor(second).view(3, 1, 1), amount)


def _draw_faces(person: Draws, photo: Draws, height: int, width: int) -> Tensor:
    """Paint ``[N, 3, H, W]`` with ellipses, back to front. Coordinates run from −1 to 1, y downwards."""
    rows, columns = torch.linspace(-1, 1, height)[:, None], torch.linspace(-1, 1, width)
    roll, zoom = _between(-0.25, 0.25, photo["roll"]), _between(0.9, 1.1, photo["zoom"])
    across, down = columns - _between(-0.12, 0.12, photo["x"]), rows - _between(-0.12, 0.12, photo["y"])
    x = (across * roll.cos() + down * roll.sin()) / zoom
    y = (down * roll.cos() - across * roll.sin()) / zoom
    front = x - _between(-0.09, 0.09, photo["yaw"])  # a turned head moves the features, not the outline
    mirrored = front.abs()
    image = _colour(photo, "wall").lerp(_colour(photo, "window"), (rows * columns + columns + 2) / 4)

    def paint(colour: Tensor | float, dx: Tensor, dy: Tensor, rx: Tensor | float, ry: Tensor | float) -> None:
        inside = 1 - torch.hypot(dx / rx, dy / ry)
        cover = (inside * ((rx * ry) ** 0.5 * min(height, width) / 2) + 0.5).clamp_(0, 1)  # a one-pixel edge
        image.lerp_(torch.as_tensor(colour), cover)

    skin = _blend((0.45, 0.29, 0.2), (0.98, 0.82, 0.7), person["skin"])
    hair = _blend((0.05, 0.04, 0.04), (0.85, 0.7, 0.4), person["hair"])
    hair *= _blend((1, 1, 1.3), (1.1, 0.7, 0.5), person["red"])
    face_width, face_height = _between(0.48, 0.7, person["width"]), _between(0.66, 0.85, person["height"])
    hair_length = _between(0, 0.45, person["hair length"])
    paint(_colour(photo, "shirt"), x, y - 1.25, 0.95, 0.5)
    hair_width = face_width + _between(0.04, 0.2, person["volume"])
    paint(hair, x, y + 0.35 - hair_length, hair_width, 0.55 + hair_length)
    paint(skin, x, y - 0.05, face_width, face_height)
    paint(hair, x, y + 0.72, face_width * 0.85, _between(0.1, 0.38, person["fringe"]))
    paint(skin.lerp(hair, person["beard"] ** 2), front, y - face_height + 0.22, face_width * 0.6, 0.26)

    eye_x = mirrored - _between(0.18, 0.34, person["eye gap"])
    eye_y = y - _between(-0.16, 0.02, person["eye line"])
    eye = _between(0.09, 0.16, person["eye size"])
    paint(0.95, eye_x, eye_y, eye, eye * _between(0.5, 0.75, photo["blink"]))
    paint(0.55 * _colour(person, "iris"), eye_x, eye_y, eye * 0.55, eye * 0.55)
    brow_y = eye_y + _between(0.13, 0.23, person["brow line"])
    brow_y += eye_x * _between(-0.4, 0.4, person["brow tilt"])
    paint(0.5 * hair, eye_x, brow_y, 0.15, _between(0.02, 0.06, person["brow"]))
    nose_width = _between(0.05, 0.14, person["nose"])
    paint(0.72 * skin, front, y - 0.17, nose_width, _between(0.07, 0.17, person["nose length"]))
    mouth_y = y - _between(0.4, 0.56, person["mouth line"]) + front**2 * _between(-0.7, 1.8, photo["smile"])
    lips = _blend((0.4, 0.15, 0.15), (0.85, 0.25, 0.35), person["lips"])
    paint(lips, front, mouth_y, _between(0.13, 0.32, person["mouth"]), _between(0.04, 0.08, photo["speech"]))

    light = _between(0.65, 1.15, photo["exposure"]) * _between(0.92, 1.08, _colour(photo, "light"))
    return image * light * (1 + columns * _between(-0.35, 0.35, photo["side light"]))
