import io
import itertools
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from fulgurite import Augment
from fulgurite.recipes.cli import main
from fulgurite.recipes.data.sources import sampling
from fulgurite.recipes.inspection import preview
from fulgurite.recipes.tracking.fonts import legible

from ..data.folders import crowd, write_image, write_people
from ..running import refusal

pytestmark = pytest.mark.usefixtures("cwd")


@pytest.fixture
def tiles(monkeypatch):
    """Takes the place of the drawing, and collects what was to be drawn."""
    found = []
    monkeypatch.setattr(
        preview,
        "captioned_sheet",
        lambda _, given, *__, **___: found.extend(given) or Image.new("RGB", (1, 1)),
    )
    return found


def test_a_plain_folder_gives_a_sheet_and_nothing_is_overwritten(cwd, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    write_image(cwd / "plain" / "$a_$ 猫.png", (200, 30, 90))
    (cwd / "plain" / "broken.jpg").write_bytes(b"")
    (cwd / "out").mkdir()
    (cwd / "out" / "preview.png").write_text("mine")
    assert main(["preview", "recipe=classify", "data.root=plain", "output_dir=out"]) == 0
    warning, path = capsys.readouterr().out.splitlines()
    assert "broken.jpg" in warning and path == str(cwd / "out" / "preview-2.png")
    assert (np.asarray(Image.open(path)) == (200, 30, 90)).all(2).sum() > 176**2
    assert (cwd / "out" / "preview.png").read_text() == "mine"
    assert sorted(file.name for file in cwd.glob("out*/*")) == ["preview-2.png", "preview.png"]


@pytest.mark.parametrize("decode", ["workers", "device"])
def test_the_ends_of_a_photo_show_only_where_training_sees_them(decode, cwd, tiles):
    image = Image.new("RGB", (60, 30), "white")
    image.paste((0, 0, 0), (12, 0, 48, 30))
    image.save(cwd / "wide.png")
    line = ["data.root=wide.png", "data.image_size=16", "augment.erase=0", f"data.decode={decode}"]
    assert main(["preview", "recipe=classify", *line]) == 0
    assert tiles[1].max() == 0 and (np.max(tiles[2:]) > 128) == (decode == "device")


@pytest.mark.parametrize("size", [(48, 48), (40, 72)])
def test_the_photo_setting_keeps_a_square_square(size, cwd, tiles):
    image = Image.new("RGB", (301, 157))
    image.paste((255, 255, 255), (135, 63, 165, 93))
    image.save(cwd / "wide.png")
    line = [
        "data.root=wide.png",
        f"data.image_size={list(size)}",
        "augment.erase=0",
        "augment.crop_area=[0.5,0.9]",
    ]
    assert main(["preview", "recipe=classify", *line]) == 0
    assert [tile.shape[:2] for tile in tiles[1:]] == [size] * 7
    for tile in tiles:
        white = tile[..., 1] > 128
        assert white.any(0).sum() == pytest.approx(white.any(1).sum(), abs=1) and white.any()
    assert len({tile.tobytes() for tile in tiles}) == 8


@pytest.mark.parametrize("recipe", ["face", "classify"])
def test_the_built_in_sets_take_every_setting_without_a_plus(recipe, cwd, tiles):
    if recipe == "classify":
        pytest.importorskip("sklearn")
    line = [
        "augment=none",
        "augment.erase=1",
        "augment.size=[9,7]",
        "augment.resize=true",
        "augment.padding=edge",
    ]
    assert main(["preview", f"recipe={recipe}", *line]) == 0
    assert len(tiles) == 64 and len(list(cwd.glob(f"outputs/{recipe}-preview-*/preview.png"))) == 1
    changed = (tiles[2] != tiles[1]).any(2)
    assert changed.shape == (9, 7) and changed.any() and (tiles[2][changed] == 128).all()


@pytest.mark.parametrize("recipe", ["face", "classify"])
@pytest.mark.parametrize("mixing", ["mixup", "cutmix"])
def test_a_tile_is_mixed_with_the_row_above_as_its_caption_says(recipe, mixing, cwd, monkeypatch):
    for channel in range(3):
        write_image(cwd / "plain" / f"{channel}.png", tuple(255 * (channel == own) for own in range(3)))
    sheets = []
    monkeypatch.setattr(
        preview, "captioned_sheet", lambda _, *x, **__: sheets.append(x) or Image.new("L", (1, 1))
    )
    line = ["data.root=plain", "data.image_size=16", "augment=none", f"augment.{mixing}=1"]
    assert main(["preview", f"recipe={recipe}", *line, *["data.align=false"] * (recipe == "face")]) == 0
    ((tiles, captions),) = sheets
    colors = np.array([tile.mean((0, 1)) / 255 for tile in tiles]).reshape(3, 8, 3)
    shares = np.array([float(x[1].split("%")[0]) / 100 for x in captions if x[0] == "training"]).reshape(
        3, 6, 1
    )
    own = colors[:, 1:2]
    assert shares.max() > 0.3
    assert colors[:, 2:] == pytest.approx(own + shares * (np.roll(own, 1, 0) - own), abs=0.01)


def test_a_policys_operations_are_named():
    column = preview._column(Augment(policy="trivial", seed=0), torch.full((60, 3, 4, 4), 0.8))
    inverted = {caption[1] for tile, caption in column if (tile == 51).all()}
    assert inverted == {"Solarize"}


def test_only_what_is_shown_is_listed_and_decoded(cwd, tiles, monkeypatch):
    write_people(cwd / "many" / "train", crowd(40, 3))
    listed, decoded, entries, decode = [], set(), sampling.visible_entries, preview.decode_image
    monkeypatch.setattr(sampling, "visible_entries", lambda folder: listed.append(folder) or entries(folder))
    monkeypatch.setattr(preview, "decode_image", lambda path, *rest: decoded.add(path) or decode(path, *rest))
    assert main(["preview", "recipe=face", "data.root=many", "data.image_size=9"]) == 0
    assert (len(listed), len(decoded)) == (1 + 11, 8)  # data.align=auto judges by 11 images


def test_sampling_reaches_every_image_once_through_links_and_lists(cwd):
    root = write_people(cwd / "set", {"a": 3, "b": 1})
    (root / "a" / "loop").symlink_to(root)
    everything = sorted(root.glob("*/*.png"))
    assert sorted(itertools.islice(sampling.sample_images(root, 0), 99)) == everything
    (cwd / "list.txt").write_text("".join(f"{path.relative_to(cwd)} 0\n" for path in everything))
    assert sorted(sampling.sample_images(cwd / "list.txt", 0)) == everything


def test_no_images_is_an_error(cwd, capsys):
    assert "no readable image" in refusal(capsys, "preview", "recipe=face", f"data.root={cwd}")
    assert not list(cwd.iterdir())


def test_a_terminal_that_cannot_spell_the_path_still_gets_it(cwd, tiles, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii", write_through=True))
    assert main(["preview", "recipe=face", f"data.root={write_image(cwd / 'a.png')}", "output_dir=é"]) == 0
    assert b"\\xe9/preview.png" in printed.getvalue()


def test_names_stay_apart_when_shortened_or_without_a_font():
    texts, _ = legible(["Vögel", "a\nb\udcff", "x" * 40 + "1", "x" * 40 + "2"], 12)
    assert texts == ["Vögel", "a\\nb\\udcff", "xxxxx…xxxxx1", "xxxxx…xxxxx2"]


def test_a_validation_folder_among_the_classes_is_not_shown(cwd):
    for name in ("cat/1.png", "dog/1.png", "val/cat/2.png", "val/dog/2.png"):
        write_image(cwd / name)
    assert sorted(sampling.sample_images(cwd, 0, cwd / "val")) == [cwd / "cat/1.png", cwd / "dog/1.png"]
