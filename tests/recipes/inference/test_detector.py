import io
import json
import re
import shutil
import tempfile
import warnings

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from fulgurite.recipes import Detector, Embedder, UserError
from fulgurite.recipes.data.images.convert import to_rgb_array
from fulgurite.recipes.data.images.sizes import ImageSizes
from fulgurite.recipes.inference.pixels import resize_as_pillow, stretched

from ...released.test_released import FILES
from .detectors import NAMES, assert_same, predicted, save_detector, scene
from .models import docs_examples, noise


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    return save_detector(tmp_path_factory.mktemp("detector") / "it's, {a}.ckpt")


@pytest.fixture(scope="module")
def detect(both):
    return Detector.load(both, "data.batch_size=2", device="cpu")


@pytest.fixture
def files(cwd):
    """A large JPEG that its EXIF tag turns, and two small PNGs."""
    (cwd / "photos").mkdir()
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.fromarray(scene(250, 410)).save("photos/a.jpg", exif=exif)
    Image.fromarray(scene(40, 90)).save("photos/b.png")
    Image.fromarray(scene(70, 33)).save("photos/c.png")
    return sorted((cwd / "photos").iterdir())


def test_the_student_gives_what_predict_does_and_neither_makes_proposals(
    detect, both, files, cwd, monkeypatch, capsys
):
    monkeypatch.setattr("fulgurite.recipes.wsddn.commands.predict.proposals_in_chunks", None)
    wanted = predicted(both, "photos", cwd / "out")
    assert "Detecting with the student" in capsys.readouterr().out
    assert (
        json.loads((cwd / "out/detections.json").read_bytes())["info"]["stage"] == detect.stage == "student"
    )
    for found, own in zip(detect(iter(files)), wanted, strict=True):
        assert_same(found, own)
        assert found["names"] == [NAMES[label] for label in own["labels"]] != []
        assert all(found["scores"] > torch.tensor([0.7, 0.5, 0.6])[found["labels"]])
    one = detect(str(files[0]))
    assert_same(one, wanted[0])
    assert one["boxes"][:, 2].max() <= 250 < one["boxes"][:, 3].max()
    assert detect([]) == [] and detect.class_names == NAMES
    assert detect.thresholds == pytest.approx({"ant": 0.7, "bee": 0.5, "cow": 0.6})


def test_one_threshold_holds_for_a_call_or_from_the_start(detect, both):
    image = scene(40, 90)
    usual, low, none = detect(image), detect(image, threshold=0.2), detect(image, threshold=1)
    assert len(low["scores"]) > len(usual["scores"]) == len(detect(image)["scores"])
    assert_same(Detector.load(both, "threshold=0.2", device="cpu")(image), low)
    shapes = [(list(none[name].shape), none[name].dtype) for name in ("boxes", "scores", "labels")]
    assert shapes == [([0, 4], torch.float32), ([0], torch.float32), ([0], torch.int64)]


def test_every_form_gives_the_pixels_that_the_embedder_takes(cwd):
    pixels, sizes = noise(23, 31, 3), ImageSizes((12, 12), (12, 12), "stretch")
    tensor, image = torch.from_numpy(pixels).permute(2, 0, 1), Image.fromarray(pixels)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    image.rotate(90, expand=True).save("turned.png", exif=exif)
    image.save("clear.png", transparency=image.getpixel((0, 0)))
    forms = [cwd / "turned.png", (cwd / "turned.png").read_bytes(), Image.open("turned.png"), image]
    forms += [Image.open("clear.png"), image.convert("P"), noise(23, 31, 4), pixels[..., 0], tensor[:1]]
    forms += [
        np.asarray(image),
        pixels[::-1],
        pixels / 255,
        np.float32(pixels / 255),
        pixels * np.uint16(257),
    ]
    forms += [
        tensor,
        tensor.numpy(),
        (tensor / 255).requires_grad_(),
        (tensor / 255).half(),
        torch.tensor(pixels),
    ]
    for form in forms:
        for bgr in (False, True):
            square, size = stretched(form, 12, torch.device("cpu"), bgr)
            np.testing.assert_array_equal(square.permute(1, 2, 0), to_rgb_array(form, sizes, None, bgr))
            assert size == (23, 31)


@pytest.mark.parametrize("size", [(75, 100), (1, 1), (56, 56), (300, 20)])
def test_a_gpus_resizing_is_pillows_but_for_rounding(size):
    wanted = np.array(Image.fromarray(pixels := noise(*size, 3)).resize((56, 56), Image.Resampling.BILINEAR))
    images = (
        torch.from_numpy(pixels).permute(2, 0, 1)[None].to("cuda" if torch.cuda.is_available() else "cpu")
    )
    errors = abs(resize_as_pillow(images, (56, 56))[0].permute(1, 2, 0).cpu().numpy().astype(int) - wanted)
    assert errors.max() <= 2 and errors.mean() < 0.25


def test_a_stack_an_open_file_and_opencvs_order(detect, files):
    wanted, pixels = detect(files[1]), scene(40, 90)
    assert_same(detect(io.BytesIO(files[1].read_bytes())), wanted)
    assert_same(detect(pixels[..., ::-1], bgr=True), wanted)
    assert_same(detect(np.stack([255 - pixels, 255 - pixels, pixels]))[2], wanted)


def test_the_first_stage_gives_what_predict_does_and_leaves_no_file(both, files, cwd, monkeypatch, capsys):
    settings = "test.stage=first", "propose.max_side=48", "test.detections=5"
    (spare := cwd / "spare").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(spare))
        patch.setattr("fulgurite.recipes.wsddn.proposals.cache.UserCache", None)
        detect = Detector.load(both, *settings, device="cpu")
        found = detect(
            [files[0], scene(40, 90)[..., ::-1], Image.open(files[2]), files[0].read_bytes()], bgr=True
        )
        with pytest.raises(UserError, match=r"index 1: .*(truncated|broken)"):
            detect([files[1], files[1].read_bytes()[:200]])
    assert detect.stage == "first" and not any(spare.iterdir())
    wanted = predicted(both, "photos", cwd / "out", *settings)
    assert "Detecting with the first stage" in capsys.readouterr().out
    for pair in zip(found, [*wanted, wanted[0]], strict=True):
        assert_same(*pair)
        assert pair[0]["names"]


def test_a_released_checkpoint_and_one_whose_student_has_not_started_have_the_first_stage(cwd):
    shutil.unpack_archive(FILES / "wsddn.zip", cwd)
    for checkpoint in ("run", save_detector("early.ckpt", trained=False)):
        detect = Detector.load(checkpoint, device="cpu")
        assert detect.stage == "first" and detect(scene(30, 40), threshold=0)["names"]


def test_given_proposals_go_to_the_first_stage(both, files, cwd):
    np.savez("boxes.npz", **{"b.png": [[10, 5, 49, 29]]})
    (found,) = predicted(both, files[1], cwd / "out", "data.proposals=boxes.npz")
    assert found["boxes"].tolist() == [[10, 5, 50, 30]] * 3


def test_the_other_stages_keys_are_named(both, caplog):
    Detector.load(both, "test.nms=0.1", "student.nms=0.1")
    assert "Ignoring test.nms: only the first stage reads that" in caplog.text


@pytest.mark.parametrize("overrides", [(), ("trainer=cpu",)])
def test_loading_changes_nothing_global(both, overrides, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch, "use_deterministic_algorithms", None)
    state, filters = torch.get_rng_state(), list(warnings.filters)
    Detector.load(both, *overrides)(scene(9, 9))
    assert torch.equal(state, torch.get_rng_state()) and torch.backends.cudnn.benchmark
    assert warnings.filters == filters and torch.is_grad_enabled()


def test_the_trainers_precision_is_followed(detect, both):
    reduced = Detector.load(both, "trainer=cpu", "trainer.precision=bf16-mixed")(scene(40, 90))
    assert 0 < abs(reduced["scores"][0] - detect(scene(40, 90))["scores"][0]) < 0.05
    assert reduced["boxes"].dtype == torch.float32


@pytest.mark.parametrize(
    ("images", "threshold", "words"),
    [
        ("gone.png", None, "Cannot detect in gone.png: No such file"),
        ([noise(9, 9, 3)] * 2 + [None], None, "index 2: it is a NoneType"),
        (np.float32(noise(9, 9, 3)), None, "Give uint8, or floats from 0 to 1"),
        (torch.full((3, 9, 9), -0.5), None, "without normalising"),
        (torch.full((3, 9, 9), torch.nan), None, "from nan"),
        (noise(0, 9, 3), None, "its shape [0, 9, 3]"),
        (torch.zeros(5, 9, 9), None, "its shape [5, 9, 9]"),
        (noise(9, 9, 3), 30, "threshold=30 must be a number from 0 to 1"),
        (noise(9, 9, 3), "0.5", "threshold='0.5' must be"),
    ],
)
def test_mistakes_are_named(detect, images, threshold, words):
    with pytest.raises(UserError, match=re.escape(words)):
        detect(images, threshold=threshold)


def test_the_wrong_class_names_the_right_one(both, trained):
    with pytest.raises(UserError, match=r"recipe=face, which finds no boxes\. Use Embedder"):
        Detector.load(trained)
    with pytest.raises(UserError, match=r"fulgurite\.recipes\.Detector"):
        Embedder.load(both)
    with pytest.raises(UserError, match=r"data\.proposals= is for `fulgurite predict`"):
        Detector.load(both, "data.proposals=boxes.npz")


def test_the_docs_example_runs(both, cwd):
    (cwd / "outputs/RUN").mkdir(parents=True)
    shutil.copy(both, "outputs/RUN/last.ckpt")
    for name in "ab":
        Image.fromarray(scene(60, 80)).save(f"{name}.jpg")
    exec(docs_examples("predict.md")[-1], names := {})
    assert names["name"] in NAMES and len(names["many"]) == 2
