import re
import subprocess
import sys

import hydra
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from fulgurite import MarginSoftmaxLoss
from fulgurite.recipes import Embedder, UserError
from fulgurite.recipes.data.images.resized import decode_aligned

from ..running import checkpoint
from .models import FACE, backbone_of, docs_examples, noise, reference, run


@pytest.fixture(scope="module")
def embed(trained):
    return Embedder.load(trained, "data.batch_size=2", device="cpu")


@pytest.fixture
def files(faces):
    return sorted(faces.glob("person[12]/*.png"))[:7]


def close(given, wanted):
    np.testing.assert_allclose(given, wanted, atol=1e-5, strict=True)


def test_the_package_and_its_help_import_no_torch():
    code = "import sys, fulgurite.recipes.cli as cli; cli.main([]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_one_image_gives_a_vector_and_any_number_give_rows(embed, trained, files):
    wanted = reference(trained, files)
    close(embed(iter(files)), wanted)
    close(embed(np.array(files, str)), wanted)
    close(embed(str(files[3])), wanted[3])
    close(embed([]), wanted[:0])
    assert (embed.embedding_size, embed.image_size, embed.mirror) == (9, (13, 11), True)


def test_mirroring_follows_the_checkpoint_unless_it_is_given(trained, files, tmp_path):
    content = checkpoint(trained)
    content["fulgurite"]["settings"]["values"]["mirror"] = False
    torch.save(content, file := tmp_path / "it's, {a}.ckpt")
    close(Embedder.load(file, device="cpu")(files), reference(trained, files, mirror=False))
    close(Embedder.load(file, device="cpu", mirror=True)(files), reference(trained, files))


def test_bare_weights_load(trained, files, tmp_path):
    torch.save(backbone_of(trained).state_dict(), tmp_path / "backbone.pt")
    shape = "backbone=small", "backbone.width=4", "backbone.embedding_size=9", "data.image_size=[13,11]"
    close(Embedder.load(tmp_path / "backbone.pt", *shape, device="cpu")(files), reference(trained, files))


def test_loading_builds_no_head_and_leaves_a_hydra_app_and_the_seed_alone(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(MarginSoftmaxLoss, "__init__", None)
    (tmp_path / "theirs.yaml").write_text("answer: 42")
    state = torch.get_rng_state()
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.2"):
        assert Embedder.load(trained).embedding_size == 9
        assert hydra.compose("theirs").answer == 42
        assert str(hydra.version.getbase()) == "1.2"
    assert torch.equal(state, torch.get_rng_state())


@settings(max_examples=6)
@given(st.integers(5, 40), st.integers(5, 40))
@example(13, 11)
def test_every_form_gives_what_the_file_does(embed, tmp_path_factory, height, width):
    pixels, file = noise(height, width, 3), tmp_path_factory.getbasetemp() / "form.png"
    Image.fromarray(pixels).save(file)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    forms = [file.read_bytes(), Image.open(file), Image.open(file).convert("RGBA"), pixels, pixels / 255]
    forms += [tensor, tensor.numpy(), (tensor / 255).requires_grad_(), torch.from_numpy(pixels)]
    close(embed(forms), embed([file] * len(forms)))
    close(embed(pixels[..., ::-1], bgr=True), embed(file))
    close(embed(torch.stack([tensor] * 3)), embed([file] * 3))
    close(embed(pixels[..., 0]), embed(Image.fromarray(pixels[..., 0])))


def test_an_opened_image_is_turned_as_its_exif_tag_says(embed, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(pixels := noise(11, 13, 3)).save(tmp_path / "a.png", exif=exif)
    close(embed(Image.open(tmp_path / "a.png")), embed(np.rot90(pixels, -1)))


def test_each_face_is_aligned_by_its_own_landmarks(embed, tmp_path):
    Image.fromarray(pixels := noise(70, 60, 3)).save(file := tmp_path / "a.png")
    points = np.stack([FACE, FACE + 5, FACE * 0.8])
    wanted = embed([decode_aligned(str(file), each, (13, 11)) for each in points])
    close(embed([file, pixels, Image.open(file)], torch.from_numpy(points)), wanted)
    close(embed(pixels, FACE.tolist()), wanted[0])


@pytest.mark.parametrize(
    ("images", "landmarks", "words"),
    [
        ("gone.png", None, "Cannot embed gone.png: No such file"),
        ([noise(9, 9, 3), None], None, "index 1: it is a NoneType"),
        (noise(9, 9, 3).astype(np.float32), None, "Give uint8, or floats from 0 to 1"),
        (torch.full((3, 9, 9), -0.5), None, "without normalising"),
        (np.full((9, 9, 3), np.nan), None, "from nan"),
        (noise(5, 9, 9), None, "its shape [5, 9, 9]"),
        (noise(0, 9, 3), None, "its shape [0, 9, 3]"),
        (noise(70, 60, 3), FACE.T, "landmarks has the shape [2, 5]"),
        (noise(70, 60, 3), FACE + 500, "lie outside"),
        (noise(70, 60, 3), [FACE, FACE], "fewer images than the 2"),
        (noise(2, 70, 60, 3), FACE, "more images than the 1"),
    ],
)
def test_mistakes_are_named(embed, images, landmarks, words):
    with pytest.raises(UserError, match=re.escape(words)):
        embed(images, landmarks)


def test_the_docs_examples_run(trained, cwd, monkeypatch):
    monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)  # on a GPU, results would vary by batch
    (cwd / "outputs").mkdir()
    (cwd / "outputs/RUN").symlink_to(trained)
    for name in "ab":
        Image.fromarray(noise(250, 250, 3)).save(f"{name}.jpg")
    run("predict", trained, cwd / "embedded", "input=a.jpg")
    names = {}
    for code in docs_examples("predict.md")[:2]:
        exec(code, names)
    close(names["first"], names["embeddings"][0])
    assert names["names"].tolist() == ["a.jpg"]


def test_an_open_file_is_one_image(trained, faces):
    embed, path = Embedder.load(trained), faces / "person0" / "0.png"
    with path.open("rb") as file:
        np.testing.assert_array_equal(embed(file), embed(path))


def test_the_trainers_precision_is_followed(trained, faces):
    file = faces / "person0" / "0.png"
    full, reduced = (
        Embedder.load(trained, "trainer=cpu", f"trainer.precision={precision}")(file)
        for precision in ("32-true", "bf16-mixed")
    )
    assert 1e-5 < abs(full - reduced).max() < 0.1
