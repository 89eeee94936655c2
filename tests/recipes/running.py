"""Runs the command line on tiny settings, and reads back what it wrote."""

import csv
import json
import struct

import numpy as np
import torch
from PIL import Image

from fulgurite.recipes.cli import main

# 12 people of 5 photos, 4 people held out: 40 images in 5 steps an epoch.
TINY = (
    "recipe=face",
    "backbone=small",
    "backbone.width=4",
    "backbone.embedding_size=9",
    "data.image_size=[13,11]",
    "data.batch_size=8",
    "data.holdout=0.33",
    "data.num_workers=0",
    "trainer=cpu",
    "trainer.max_epochs=2",
    "trainer.log_every_n_steps=2",
    "logger=csv",
)


def write_faces(folder, people=12, photos=5, prefix="person"):
    """Each person is a pattern, and each photo of them adds its own noise."""
    rng = np.random.default_rng(people)
    for person in range(people):
        pattern = rng.integers(0, 128, (13, 11, 3), np.uint8)
        (folder / f"{prefix}{person}").mkdir(parents=True)
        for photo in range(photos):
            pixels = pattern + rng.integers(0, 128, pattern.shape, np.uint8)
            Image.fromarray(pixels).save(folder / f"{prefix}{person}" / f"{photo}.png")
    return folder


def train(faces, folder, *overrides):
    assert main(["train", *TINY, f"data.root={faces}", f"output_dir={folder}", *overrides]) == 0
    return folder


def refusal(capsys, *arguments):
    """The message of a command that must fail as a user's mistake does."""
    capsys.readouterr()
    assert main([str(argument) for argument in arguments]) == 1
    message = capsys.readouterr().err.rpartition("error: ")[2]
    assert 1 <= len(message.splitlines()) <= 6
    return message


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def metrics(folder, prefix=""):
    figures = json.loads((folder / "metrics.json").read_text())
    return {name: value for name, value in figures.items() if name.startswith(prefix)}


def history(folder, column):
    """``{step: value}`` of one column of the CSV."""
    with (folder / "metrics.csv").open() as file:
        return {int(row["step"]): float(row[column]) for row in csv.DictReader(file) if row[column]}


def checkpoint(folder, name="last"):
    return torch.load(folder / "checkpoints" / f"{name}.ckpt", weights_only=True)


def wandb_records(folder):
    """The records of the folder's one offline run."""
    (file,) = folder.glob("wandb/offline-run-*/run-*.wandb")
    return records_in(file)


def records_in(file):
    """A ``.wandb`` file is 32 KiB blocks of fragments, after a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pending, records = file.read_bytes(), 7, b"", []
    while place + 7 <= len(data):
        if (room := -place % 32768) and room < 7:
            place += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, place)
        pending += data[place + 7 : place + 7 + length]
        place += 7 + length
        if kind in (1, 4) and place <= len(data):
            records.append(Record.FromString(pending))
            pending = b""
    return records
