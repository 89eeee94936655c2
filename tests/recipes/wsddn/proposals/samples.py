"""Photos' records, and proposal files as other programs write them."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fulgurite.recipes.errors import UserError
from fulgurite.recipes.wsddn.photos import Photo
from fulgurite.recipes.wsddn.proposals.source import proposals_for

BOXES = np.array([[0, 2, 91, 30], [5, 0, 20, 47], [60, 11, 90, 40]], np.float32)  # in a photo of 47×91
INCLUSIVE = (BOXES - (0, 0, 1, 1)).astype(np.uint16)


def photo(name, id=None, size=(47, 91), folder="/photos"):
    return Photo(Path(folder, name), name, name if id is None else id, size)


def get(photos, file=None, *, order="auto", max_boxes=2000, max_side=48, workers=2, sam=None, **more):
    """By selective search, unless ``sam`` names a model."""
    data = {"proposals": file, "proposal_order": order, "max_proposals": max_boxes, "num_workers": workers}
    propose = {"method": "sam" if sam else "selective_search", "name": sam, "max_side": max_side, "points": 4}
    config = {"data": data, "propose": propose, "backbone": {"_target_": ""}}
    return proposals_for(photos, config, device=torch.device("cpu"), **more)


def refusal(photos, file=None, **changes):
    with pytest.raises(UserError) as error:
        get(photos, file, **changes)
    assert len(str(error.value).splitlines()) <= 6
    return str(error.value)


def same(found, expected):
    assert [boxes.tolist() for boxes in found] == [np.asarray(boxes).tolist() for boxes in expected]
    assert all(boxes.dtype == np.float32 and boxes.shape[1:] == (4,) for boxes in found)


def paint(folder, name, size=(47, 91), seed=0):
    """A red block on coarse noise, over the middle third of the height and the third quarter of the width."""
    height, width = size
    noise = np.random.default_rng(seed).integers(0, 120, (4, 5, 3), dtype=np.uint8)
    image = Image.fromarray(noise).resize((width, height), Image.Resampling.NEAREST)
    image.paste((255, 0, 0), (width // 2, height // 3, 3 * width // 4, 2 * height // 3))
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    image.save(folder / name)
    return photo(name, size=size, folder=folder)


def write_npz(path, sets):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **{key: np.array(boxes) - (0, 0, 1, 1) for key, boxes in sets.items()})
    return path


def write_pkl(path, sets, ids="indexes", **more):
    boxes = [(boxes - (0, 0, 1, 1)).astype(np.float32) for boxes in sets.values()]
    path.write_bytes(pickle.dumps({"boxes": boxes, ids: list(sets), **more}, protocol=2))
    return path


def write_json(path, sets):
    results = [
        {"image_id": key, "category_id": 7, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": 0.5}
        for key, boxes in sets.items()
        for x1, y1, x2, y2 in boxes.tolist()
    ]
    path.write_text(json.dumps(results))
    return path


def to_matlab(boxes):
    return (boxes + np.array([1, 1, 0, 0]))[:, [1, 0, 3, 2]].astype(np.uint16)


def save_mat(path, variables):
    """Lists become cell arrays."""
    pytest.importorskip("pymatreader")
    from scipy.io import savemat

    def cells(values):
        array = np.empty((1, len(values)), object)
        for index, value in enumerate(values):
            array[0, index] = value
        return array

    path.parent.mkdir(parents=True, exist_ok=True)
    savemat(path, {name: cells(v) if isinstance(v, list) else v for name, v in variables.items()})
    return path


def save_mat73(path, variables):
    pytest.importorskip("pymatreader")
    import h5py

    def put(file, name, value):
        if isinstance(value, list):
            items = [put(file, f"#refs#/{name}{index}", item).ref for index, item in enumerate(value)]
            data, kind = np.array(items, h5py.ref_dtype)[:, None], "cell"
        elif isinstance(value, str):
            data, kind = np.array([[ord(letter)] for letter in value], np.uint16), "char"
        else:
            data, kind = value.T if value.size else np.array(value.shape, np.uint64), "double"
        file[name] = data
        file[name].attrs["MATLAB_class"] = np.bytes_(kind)
        if kind == "double" and not value.size:
            file[name].attrs["MATLAB_empty"] = 1
        return file[name]

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            put(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    return path


def write_mat(path, sets, save=save_mat, **more):
    return save(path, {"images": list(sets), "boxes": [to_matlab(boxes) for boxes in sets.values()], **more})
