import io
import json
import pickle
import shutil
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image
from sklearn.model_selection import KFold

from fulgurite.data.alignment import ARCFACE_TEMPLATE
from fulgurite.recipes.cli import main
from fulgurite.recipes.data.images.resized import decode_image

from ..running import contents, refusal, write_faces

SIZE = (13, 11)
SMALL = ("data.image_size=[13,11]", "data.num_workers=0")


def pack(folder, *overrides):
    assert main(["pack", *SMALL, f"output_dir={folder}", *overrides]) == 0
    return folder


def records(folder):
    """Each label and image, looked up as arcface_torch does: through the index, as far as key 0 says."""
    data = (folder / "train.rec").read_bytes()
    offsets = dict(map(int, line.split("\t")) for line in (folder / "train.idx").read_text().splitlines())

    def payload(key):
        magic, length = struct.unpack_from("<II", data, offsets[key])
        assert magic == 0xCED7230A
        return data[offsets[key] + 8 :][:length]

    end = int(struct.unpack_from("<f", payload(0), 24)[0])
    return [(struct.unpack_from("<f", payload(key), 4)[0], payload(key)[24:]) for key in range(1, end)]


def by_opencv(image):
    """As stored, so that a wrong mode or an orientation that is only a tag would show."""
    return cv2.imdecode(np.frombuffer(image, np.uint8), cv2.IMREAD_UNCHANGED)[..., ::-1]


def described(folder):
    return json.loads((folder / "identities.json").read_text())


def write_pairs(file, outcomes):
    """Pair i is photos 0 and 1 + i // 11 of person i % 11, or the second one is the next person's."""
    pairs = [
        (f"person{i % 11}/0.png", f"person{i % 11 + (not same)}/{1 + i // 11}.png", same)
        for i, same in enumerate(outcomes)
    ]
    file.write_text("".join(f"{first} {second} {int(same)}\n" for first, second, same in pairs))
    return pairs


@pytest.mark.parametrize("workers", [0, 2])
def test_folders_are_stored_byte_for_byte_in_order(tmp_path, capsys, workers):
    faces = write_faces(tmp_path / "faces", people=9, photos=8, prefix="李 ")
    packed = pack(tmp_path / "packed", f"data.root={faces}", f"data.num_workers={workers}")
    names = [f"李 {person}" for person in range(9)]
    files = [(label, faces / name / f"{photo}.png") for label, name in enumerate(names) for photo in range(8)]
    assert records(packed) == [(label, file.read_bytes()) for label, file in files]
    assert described(packed) == {"version": 1, "identities": names, "skipped": {}}
    assert (packed / "property").read_text() == "9,13,11"
    assert len(list(packed.iterdir())) == 4
    assert capsys.readouterr().out.splitlines()[-1] == str(packed)


def test_a_list_is_grouped_by_identity_and_numbered_from_0(faces, tmp_path):
    lines = [(faces / f"person0/{photo}.png", label) for photo, label in enumerate([10, 3, 10, 3])]
    (tmp_path / "list.txt").write_text("".join(f"{path} {label}\n" for path, label in lines), "utf-8")
    packed = pack(tmp_path / "packed", f"data.root={tmp_path / 'list.txt'}")
    assert records(packed) == [(n // 2, lines[i][0].read_bytes()) for n, i in enumerate([1, 3, 0, 2])]
    assert described(packed)["identities"] == ["3", "10"]


@pytest.mark.parametrize(("quality", "kind", "tolerance"), [("null", "PNG", 0), (95, "JPEG", 4)])
def test_other_images_become_what_training_would_see(tmp_path, quality, kind, tolerance):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    odd, plain = tmp_path / "faces/odd", tmp_path / "faces/plain"
    odd.mkdir(parents=True)
    plain.mkdir()
    for mode, name in [("L", "grey.jpg"), ("RGBA", "alpha.png"), ("CMYK", "cmyk.jpg"), ("P", "palette.png")]:
        image.convert(mode).save(odd / name)
    image.convert("L").save(odd / "a.pgm")
    image.save(odd / "a.webp")
    image.save(odd / "bitmap.jpg", "BMP")
    image.save(odd / "turned.jpg", exif=exif)
    image.save(odd / "turned.png", exif=exif)
    image.resize((13, 11)).save(odd / "wide.JPG")
    image.save(plain / "kept.jpg", quality=30)
    *anew, kept = records(pack(tmp_path / "packed", f"data.root={odd.parent}", f"quality={quality}"))
    assert kept == (1, (plain / "kept.jpg").read_bytes())
    for (_, stored), file in zip(anew, sorted(odd.iterdir()), strict=True):
        assert Image.open(io.BytesIO(stored)).format == kind
        assert abs(by_opencv(stored).astype(int) - decode_image(str(file), SIZE)).mean() <= tolerance, file


def test_unreadable_images_are_listed_and_leave_no_gap(tmp_path, capsys):
    faces = write_faces(tmp_path / "faces", people=4, photos=2)
    bad = ["person1/0.png", "person1/1.png", "person2/0.png"]
    for name, length in zip(bad, [0, 20, 200], strict=True):
        (faces / name).write_bytes((faces / name).read_bytes()[:length])
    packed = pack(tmp_path / "packed", f"data.root={faces}")
    assert [label for label, _ in records(packed)] == [0, 0, 1, 2, 2]
    assert described(packed)["identities"] == ["person0", "person2", "person3"]
    assert list(described(packed)["skipped"]) == bad
    printed = capsys.readouterr().out
    assert all(name in printed for name in bad)

    shutil.rmtree(faces / "person0")
    (faces / "person3/0.png").write_bytes(b"")
    assert "Most images" in refusal(capsys, "pack", f"data.root={faces}", f"output_dir={tmp_path / 'none'}")
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize("is_sorted", [False, True])
def test_the_ten_runs_of_a_bin_are_the_lists_folds(faces, tmp_path, is_sorted):
    pairs = write_pairs(tmp_path / "ours.txt", [i < 21 if is_sorted else i % 4 < 2 for i in range(43)])
    packed = pack(tmp_path / "packed", f"data.val_root={faces}", f"data.pairs={tmp_path / 'ours.txt'}")
    assert [path.name for path in packed.iterdir()] == ["ours.bin"]
    images, same = pickle.loads((packed / "ours.bin").read_bytes())
    stored = list(zip(images[::2], images[1::2], same, strict=True))
    listed = [((faces / a).read_bytes(), (faces / b).read_bytes(), outcome) for a, b, outcome in pairs]
    for fold, (_, run) in enumerate(KFold(10).split(stored)):
        assert [stored[i] for i in run] == (listed[fold::10] if is_sorted else [listed[i] for i in run])


def test_a_pair_is_never_dropped(tmp_path, capsys):
    write_faces(tmp_path / "train", people=2, prefix="other")
    write_faces(tmp_path / "test")
    write_pairs(tmp_path / "pairs.txt", [True, False] * 5)
    (tmp_path / "test/person2/0.png").write_bytes(b"")
    before = contents(tmp_path)
    message = refusal(capsys, "pack", *SMALL, f"data.root={tmp_path}", f"output_dir={tmp_path / 'packed'}")
    assert "person2/0.png" in message and "folds" in message
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["train.rec", "train.idx", "property", "identities.json", "pairs.bin"])
def test_nothing_is_overwritten(faces, tmp_path, capsys, name):
    write_pairs(tmp_path / "pairs.txt", [True, False])
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    settings = f"data.root={faces}", f"data.pairs={tmp_path / 'pairs.txt'}", f"output_dir={tmp_path}"
    assert f"already holds {name}" in refusal(capsys, "pack", *settings)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("method", ["read_bytes", "rename"])
def test_an_interrupted_pack_leaves_nothing(faces, tmp_path, monkeypatch, method):
    original = getattr(Path, method)

    def interrupted(path, *rest):
        if path.name == "train.rec" or path.parent.name == "person9":
            raise KeyboardInterrupt
        return original(path, *rest)

    write_pairs(tmp_path / "pairs.txt", [True, False])
    monkeypatch.setattr(Path, method, interrupted)
    settings = f"data.root={faces}", f"data.pairs={tmp_path / 'pairs.txt'}", f"output_dir={tmp_path}"
    assert main(["pack", *SMALL, *settings]) == 130
    assert [path.name for path in tmp_path.iterdir()] == ["pairs.txt"]


@pytest.mark.parametrize("setting", ["quality=0", "quality=high", "data.num_workers=-1", "landmarks=no.csv"])
def test_a_bad_setting_is_named(faces, cwd, capsys, setting):
    assert setting.partition("=")[0] in refusal(capsys, "pack", f"data.root={faces}", setting)
    assert not list(cwd.iterdir())


def test_landmarks_align_both_parts(tmp_path, capsys):
    """Each photo holds a face on the template, somewhere in it."""
    rng, lines, crops = np.random.default_rng(0), [], {}
    for place, (folder, photo) in enumerate(np.ndindex(4, 2)):
        name = f"{('train/al', 'train/bo', 'val/cy', 'val/di')[folder]}/{photo}.png"
        pixels, left, top = rng.integers(0, 256, (130, 190, 3), np.uint8), 9 * place, 2 * place
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / name)
        crops[name] = pixels[top : top + 112, left : left + 112].tobytes()
        lines.append(",".join([name, *map(str, (ARCFACE_TEMPLATE + np.array([left, top])).ravel())]))
    (tmp_path / "points.csv").write_text("\n".join(lines[1:]))
    (tmp_path / "pairs.txt").write_text("cy/0.png cy/1.png 1\ndi/1.png cy/0.png 0")
    settings = f"data.root={tmp_path}", f"landmarks={tmp_path / 'points.csv'}", "data.image_size=112"
    packed = pack(tmp_path / "packed", *settings, "quality=null")
    assert [by_opencv(image).tobytes() for _, image in records(packed)] == list(crops.values())[1:4]
    assert "landmarks are missing" in described(packed)["skipped"]["al/0.png"]
    images, _ = pickle.loads((packed / "pairs.bin").read_bytes())
    expected = [crops[f"val/{name}.png"] for name in ("cy/0", "cy/1", "di/1", "cy/0")]
    assert [by_opencv(image).tobytes() for image in images] == expected

    (tmp_path / "points.csv").write_text(lines[0])
    assert "no landmarks for 6 of 7" in refusal(capsys, "pack", *settings, f"output_dir={tmp_path / 'none'}")
