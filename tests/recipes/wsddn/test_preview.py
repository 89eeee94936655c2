import pytest

from fulgurite.recipes.cli import main
from fulgurite.recipes.inspection import preview

from .annotations.sets import herd, write_coco, write_csv, write_images, write_voc

FORMS = {
    "coco": lambda root, photos: write_coco(root / "annotations" / "all.json", root / "images", photos),
    "csv": lambda root, photos: write_csv(root / "tags.csv", root / "images", photos),
    "voc": lambda root, photos: write_voc(root, train=photos),
    "untagged": lambda root, photos: write_images(root / "images", photos),
}


@pytest.mark.parametrize("form", FORMS)
def test_preview_shows_the_photos_of_any_form(tmp_path, monkeypatch, form):
    root, shown, sheet = FORMS[form](tmp_path / "set", herd(8)), [], preview.captioned_sheet
    write_images(tmp_path / "set" / "SegmentationClass", ["mask"])

    def noting(title, tiles, captions, columns):
        shown.extend(caption[0].rpartition("/")[2] for caption in captions[::columns])
        return sheet(title, tiles, captions, columns=columns)

    monkeypatch.setattr(preview, "captioned_sheet", noting)
    keys = [f"data.root='{root}'", f"output_dir='{tmp_path}'", "data.scales=[32]"]
    assert main(["preview", "recipe=wsddn", *keys]) == 0
    assert sorted(shown) == [f"{stem}.jpg" for stem in herd(8)]
