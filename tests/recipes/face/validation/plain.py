"""Sets to measure on, and the tiny runs' model in plain torch."""

import io
import pickle

import numpy as np
import torch
from PIL import Image

from fulgurite.recipes.backbones import SmallConvNet
from fulgurite.recipes.cli import main

from ...running import checkpoint, metrics

SIZE = (13, 11)


def photo(person, rng, size=SIZE):
    pattern = np.random.default_rng(person).integers(0, 128, (*size, 3), np.uint8)
    return pattern + rng.integers(0, 128, pattern.shape, np.uint8)


def save(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def png(pixels):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "png")
    return stream.getvalue()


def write_pairs(path, pairs=43, seed=0):
    """A ``.bin`` in which some images come twice. Gives its images' pixels and its flags."""
    rng = np.random.default_rng(seed)
    same = (rng.random(pairs) < 0.5).tolist()
    images = [photo(pair + side * (not flag), rng) for pair, flag in enumerate(same) for side in (0, 1)]
    images[-2] = images[0]
    path.write_bytes(pickle.dumps((list(map(png, images)), same)))
    return images, same


def embedder(run, mirror=True):
    """From pixels ``[H, W, 3]`` to the raw embedding."""
    net = SmallConvNet(embedding_size=9, image_size=SIZE, width=4).eval()
    weights = checkpoint(run)["state_dict"]
    net.load_state_dict({name: weights[f"backbone.{name}"] for name in net.state_dict()})

    @torch.no_grad()
    def embed(pixels):
        image = torch.tensor(np.asarray(pixels)).permute(2, 0, 1)[None] / 127.5 - 1
        return (net(image) + mirror * net(image.flip(3)))[0].double().numpy()

    return embed


def unit(vector):
    return vector / np.linalg.norm(vector)


def evaluate(source, folder, *overrides):
    line = ["eval", f"checkpoint={source}", "trainer=cpu", "logger=csv", f"output_dir={folder}"]
    assert main([*line, "data.num_workers=0", *overrides]) == 0
    return metrics(folder, "val/")


def write_ijb(folder, loose=False):
    """12 templates of 4 people, with ids that have gaps and media ids that several templates share.

    Returns:
        Each face's pixels, template, medium, points and score, and the pairs with their labels.
    """
    rng, faces = np.random.default_rng(0), []
    for template in range(12):
        for _ in range(rng.integers(1, 6)):
            size = tuple(rng.integers(20, 30, 2)) if loose else SIZE
            points = np.array([[6, 7], [14, 7], [10, 11], [7, 15], [13, 15]]) + rng.random((5, 2)).round(2)
            score = round(rng.uniform(0.05, 1), 3)
            faces.append((photo(template % 4, rng, size), 7 * template + 3, rng.integers(2), points, score))
    faces = [faces[place] for place in rng.permutation(len(faces))]
    pairs = [(7 * a + 3, 7 * b + 3, int(a % 4 == b % 4)) for a in range(12) for b in range(12) if a != b]
    for number, face in enumerate(faces):
        save(face[0], folder / "loose_crop" / f"{number}.png")
    lists = {
        "face_tid_mid": [(f"{number}.png", *face[1:3]) for number, face in enumerate(faces)],
        "name_5pts_score": [(f"{number}.png", *face[3].flat, face[4]) for number, face in enumerate(faces)],
        "template_pair_label": pairs,
    }
    (folder / "meta").mkdir()
    for name, rows in lists.items():
        (folder / "meta" / f"ijbc_{name}.txt").write_text("".join(" ".join(map(str, r)) + "\n" for r in rows))
    return faces, pairs
