"""Writes the files under 0.1.0/. Run it with that release's Python, and never with a later one.

    python tests/released/write.py

A run's archive holds its folder, its data, and in ``expected.json`` what the release computes from them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import programs
import torch
from PIL import Image

import fulgurite

OUT = Path(__file__).resolve().parent / "0.1.0"
SCRATCH = Path("/tmp/fulgurite")  # a run records its paths


def write_people(root):
    rng = np.random.default_rng(0)
    for person in range(5):
        pattern = rng.integers(0, 128, (13, 11, 3), np.uint8)
        (root / f"person{person}").mkdir(parents=True)
        for photo in range(4):
            pixels = pattern + rng.integers(0, 128, pattern.shape, np.uint8)
            Image.fromarray(pixels).save(root / f"person{person}" / f"{photo}.png")


def write_voc(root):
    rng, proposals = np.random.default_rng(0), {}
    for folder in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (root / folder).mkdir(parents=True)
    for number in range(15):
        pixels, (x, y) = rng.integers(0, 64, (32, 32, 3), np.uint8), rng.integers(1, 16, 2)
        pixels[y : y + 14, x : x + 14, number % 2] = 255
        Image.fromarray(pixels).save(root / f"JPEGImages/{number}.jpg")
        box = f"<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + 14}</xmax><ymax>{y + 14}</ymax>"
        (root / f"Annotations/{number}.xml").write_text(
            f"<annotation><object><name>{('red', 'green')[number % 2]}</name>"
            f"<bndbox>{box}</bndbox></object></annotation>"
        )
        corners = np.vstack([[x, y], rng.integers(0, 18, (7, 2))])
        proposals[str(number)] = np.hstack([corners, corners + 13]).astype(np.uint16)
    for split, numbers in (("train", range(12)), ("val", range(12, 15))):
        (root / f"ImageSets/Main/{split}.txt").write_text("\n".join(map(str, numbers)))
    np.savez(root / "proposals.npz", **proposals)


def write_run(name, overrides):
    folder = SCRATCH / name
    (write_voc if name == "wsddn" else write_people)(folder / "data")
    paths = (f"data.root={folder}/data", f"output_dir={folder}/run")
    programs.run_command("train", *programs.COMMON, *overrides, *paths, "trainer.max_steps=5")
    for plot in [*(folder / "run").rglob("*.png"), *(folder / "run").rglob("*.jpg")]:
        plot.unlink()  # large, and never read back
    moved = shutil.copytree(folder, SCRATCH / f"{name}_moved")
    uses = (programs.evaluate, programs.predict, programs.resume)
    (folder / "expected.json").write_text(json.dumps({use.__name__: use(moved) for use in uses}))
    shutil.make_archive(OUT / name, "zip", folder)


def write_modules():
    torch.manual_seed(0)
    modules = {
        "arcface": fulgurite.MarginSoftmaxLoss.arcface(5, 6),
        "sub_centers": fulgurite.MarginSoftmaxLoss.cosface(5, 6, sub_centers=2),
        "sampled": fulgurite.MarginSoftmaxLoss.cosface(9, 6, sample_rate=0.6),
        "sharded": fulgurite.MarginSoftmaxLoss.sphereface(5, 6, sharded=True),
        "under_center_sgd": fulgurite.MarginSoftmaxLoss.arcface(5, 6),
        "adaface": fulgurite.AdaFaceLoss(5, 6, momentum=0.5),
        "magface": fulgurite.MagFaceLoss(5, 6),
        "elasticface": fulgurite.ElasticFaceLoss(5, 6),
        "combined_margin": fulgurite.CombinedMargin(m2=0.3, m3=0.1),
        "svm": fulgurite.SVMLoss(margin=2.0),
        "smooth_l1": fulgurite.SmoothL1Loss(beta=0.5),
        "augment": fulgurite.Augment(size=4, degrees=20, color_gain=0.2, elastic_amplitude=1, seed=3),
    }
    optimizer = fulgurite.CenterSGD(modules["under_center_sgd"], lr=0.1, momentum=0.9)
    modules["under_center_sgd"](programs.wave(2, 6), torch.tensor([1, 3])).backward()
    optimizer.step()
    (OUT / "modules").mkdir()
    expected = {}
    for name, module in modules.items():
        programs.call_module(module)
        torch.save(module, path := OUT / "modules" / f"{name}.pt")
        expected[name] = programs.call_module(torch.load(path, weights_only=False))
    return expected


def write_lightning_checkpoint():
    augment = fulgurite.Augment(flip=1)
    callback = fulgurite.GPUAugmentation(augment, key="image", boxes="regions", stages=("train", "val"))
    torch.save(callback, OUT / "callback.pt")
    programs.fit(epochs=1, seed=1).save_checkpoint(OUT / "lightning.ckpt")
    return programs.fit(epochs=3, seed=1).lightning_module.losses[3:]


if __name__ == "__main__":
    OUT.mkdir()
    SCRATCH.mkdir()
    try:
        expected = {"modules": write_modules(), "lightning": write_lightning_checkpoint()}
        (OUT / "expected.json").write_text(json.dumps(expected) + "\n")
        for name, overrides in programs.RUNS.items():
            write_run(name, overrides)
    finally:
        shutil.rmtree(SCRATCH)
