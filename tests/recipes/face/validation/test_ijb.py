import shutil

import cv2
import numpy as np
import pytest
import torch

from fulgurite.data.alignment import arcface_template
from fulgurite.recipes.errors import UserError
from fulgurite.recipes.face.metrics import Scorer
from fulgurite.recipes.face.validation import ijb_tables
from fulgurite.recipes.face.validation.ijb import TemplatePairs, read_ijb
from fulgurite.recipes.face.validation.sets import ValidationSet

from .plain import SIZE, embedder, evaluate, unit, write_ijb

pytestmark = pytest.mark.usefixtures("cwd")


def aligned(pixels, points):
    rows = [row for x, y in points for row in ([x, -y, 1, 0], [y, x, 0, 1])]
    a, b, dx, dy = np.linalg.lstsq(np.array(rows), arcface_template(SIZE).ravel(), rcond=None)[0]
    return cv2.warpAffine(pixels, np.array([[a, -b, dx], [b, a, dy]]), SIZE[::-1])


def slowly(faces, pairs, embed):
    """The TAR and threshold at FAR 0.1 and 0.01, by loops."""
    media = {}
    for pixels, template_id, medium, points, score in faces:
        crop = pixels if pixels.shape[:2] == SIZE else aligned(pixels, points)
        media.setdefault(template_id, {}).setdefault(medium, []).append(embed(crop) * score)
    pooled = {key: unit(sum(np.mean(m, 0) for m in each.values())) for key, each in media.items()}
    same, different = ([pooled[a] @ pooled[b] for a, b, label in pairs if label == kind] for kind in (1, 0))
    expected = {}
    for name, one_in in (("1e-1", 10), ("1e-2", 100)):
        threshold = sorted(different, reverse=True)[len(different) // one_in]
        expected[f"val/ijbc/threshold_at_far_{name}"] = threshold
        expected[f"val/ijbc/tar_at_far_{name}"] = np.mean(np.array(same) > threshold)
    return expected


def lists_of(folder):
    ijb = read_ijb(folder, SIZE)
    return [
        a.tolist() for a in (ijb.templates, ijb.media, ijb.scores, ijb.images.points, ijb.pairs, ijb.same)
    ]


@pytest.mark.parametrize(("loose", "scored"), [(False, True), (False, False), (True, True)])
def test_the_metrics_are_those_of_loops(loose, scored, trained, cwd):
    faces, pairs = write_ijb(cwd / "IJBC", loose)
    if not scored:
        (cwd / "IJBC/meta/ijbc_name_5pts_score.txt").unlink()
        (cwd / "IJBC/loose_crop").rename(cwd / "IJBC/aligned")
        faces = [(*face[:4], 1) for face in faces]
    found = evaluate(trained, cwd / "out", "data.ijb=IJBC", f"data.cache_gib={int(not loose)}")
    assert found == pytest.approx(slowly(faces, pairs, embedder(trained)), abs=1e-4 if loose else 1e-5)


def test_a_template_without_a_readable_face_loses_its_pairs(trained, cwd, capsys, monkeypatch):
    monkeypatch.setattr("fulgurite.recipes.data.loading.unreadable.UnreadableTally.allowed", 99)
    faces, pairs = write_ijb(cwd / "IJBC", loose=True)
    lost = {number for number, face in enumerate(faces) if face[1] == 10} | {0}
    for number in lost:
        (cwd / f"IJBC/loose_crop/{number}.png").write_bytes(b"")
    faces = [face for number, face in enumerate(faces) if number not in lost]
    found = evaluate(trained, cwd / "out", "data.ijb=IJBC", "data.cache_gib=0")
    expected = slowly(faces, [pair for pair in pairs if 10 not in pair[:2]], embedder(trained))
    assert "Dropping 22 of the 132 pairs" in capsys.readouterr().out
    assert found == pytest.approx({name: expected[name] for name in expected if "1e-1" in name}, abs=1e-4)


def test_rates_go_down_to_one_in_a_million():
    angles = torch.linspace(0, 3, 1000)
    templates = torch.stack([angles.cos(), angles.sin()], 1)
    second = torch.cat([torch.tensor([100, 200]), torch.full((10**6 - 2,), 900), torch.tensor([150, 250])])
    pairs = TemplatePairs(torch.stack([0 * second, second], 1).int(), torch.arange(len(second)) >= 10**6)
    found = Scorer(fars=[0.5], max_images=2).score_sets([ValidationSet("b", pairs, [])], [templates]).metrics
    assert [found[f"b/tar_at_far_1e-{power}"] for power in range(1, 7)] == [1, 1, 1, 1, 1, 0.5]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: "IJB-C, release 2\n# a note\nfirst;second;third\n" + text.replace(" ", ";"),
        lambda text: '"' + text.replace(" ", '","').replace("\n", '"\n"')[:-1],
        lambda text: text.replace(" 1\n", " 1.0\n").replace(" ", "\t").strip(),
    ],
)
def test_lists_read_the_same_however_they_were_saved(resave, cwd, monkeypatch):
    monkeypatch.setattr(ijb_tables, "_LINES_AT_ONCE", 7)
    write_ijb(cwd, loose=True)
    clean = lists_of(cwd)
    for file in (cwd / "meta").iterdir():
        lines = file.read_text().splitlines(keepends=True)
        file.write_bytes(resave("".join(lines[::-1] if "5pts" in file.name else lines)).encode())
    assert lists_of(cwd / "meta") == clean


@pytest.mark.parametrize(
    ("name", "line", "text", "words"),
    [
        ("template_pair_label", 20, "3 11 1", "line 20.*No face belongs to template 11"),
        ("template_pair_label", 20, "3 999 1", "line 20.*template 999"),
        ("template_pair_label", 1, "#REF! 10 1", "line 1:"),
        ("template_pair_label", 9, "3 10 2", "line 9"),
        ("template_pair_label", 1, "3 10", "line 1:"),
        ("template_pair_label", 132, "3 1" + "0" * 5000 + " 1", "line 132"),
        ("face_tid_mid", 3, "2.png 10", "line 3"),
        ("face_tid_mid", 3, "2.png 1.5 4", "line 3"),
        ("name_5pts_score", 3, "", "no line for 2.png"),
        ("name_5pts_score", 3, "2.png" + " 1" * 10, "line 3"),
        ("name_5pts_score", 3, "2.png" + " 1" * 10 + " nan", "line 3"),
        ("name_5pts_score", 3, "2.png" + " 1e99" * 11, "line 3"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_line_is_named(name, line, text, words, cwd, monkeypatch):
    monkeypatch.setattr(ijb_tables, "_LINES_AT_ONCE", 7)
    write_ijb(cwd)
    lines = (file := cwd / f"meta/ijbc_{name}.txt").read_text().splitlines()
    file.write_text("\n".join([*lines[: line - 1], text, *lines[line:]]))
    with pytest.raises(UserError, match=f"(?s){name}.*{words}"):
        read_ijb(cwd, SIZE)


def test_crops_that_cannot_be_aligned_are_refused(cwd):
    faces, _ = write_ijb(cwd, loose=True)
    file = cwd / "meta/ijbc_name_5pts_score.txt"
    file.write_text("".join(f"{n}.png {' '.join(map(str, f[3].T.flat))} 1\n" for n, f in enumerate(faces)))
    steps = {
        "in the order x1 … x5": file.unlink,
        "differ in size": lambda: shutil.rmtree(cwd / "loose_crop"),
        "Add loose_crop/0.png": (cwd / "meta/ijbc_face_tid_mid.txt").unlink,
        "has no meta/.face_tid_mid": lambda: None,
    }
    for words, worsen in steps.items():
        with pytest.raises(UserError, match=words):
            read_ijb(cwd, SIZE)
        worsen()
