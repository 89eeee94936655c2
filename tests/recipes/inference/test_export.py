import copy
import shutil

import numpy as np
import onnx
import pytest
import torch
from PIL import ExifTags, Image
from torch import nn

from fulgurite.recipes import Embedder, UserError
from fulgurite.recipes.backbones import IResNet
from fulgurite.recipes.face.validation.bins import write_bin
from fulgurite.recipes.inference import onnx_export

from ..running import checkpoint, contents, refusal, write_faces
from .models import answers, backbone_of, docs_examples, noise, normalised, reference, run, settled


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "deployed"
    return folder, run("export", trained, folder)


@pytest.fixture
def translated(exported, monkeypatch):
    """Spares the slow step. Give the graph that stands in for its result."""
    model = onnx.load(exported[0] / "model.onnx")
    model.opset_import[0].version = 18
    monkeypatch.setattr(onnx_export, "_translate", lambda *_: copy.deepcopy(model))
    return model


def test_the_model_takes_any_batch_and_equals_torch(exported, trained, faces):
    folder, about = exported
    assert sorted(file.name for file in folder.iterdir()) == ["backbone.pt", "model.json", "model.onnx"]
    images = normalised(sorted(faces.glob("*/0.png")))
    (embeddings,) = answers(folder, data=images)
    np.testing.assert_allclose(embeddings, backbone_of(trained)(images).detach(), atol=1e-4)
    assert about["version"] == 1 and about["onnx"]["inputs"] == {"data": ["batch", 3, 13, 11]}
    assert about["preprocessing"]["mean"] == about["preprocessing"]["std"] == [127.5] * 3
    assert about["thresholds"]["validation"]["at_far"][0]["far"] == 0.1


@pytest.mark.slow
def test_an_iresnet_drops_in_for_insightfaces_and_loads_back(cwd, capsys):
    backbone = settled(IResNet(embedding_size=7, image_size=(20, 12)), (20, 12))
    torch.save(backbone.to(memory_format=torch.channels_last).half().state_dict(), "theirs.pt")
    about = run("export", "theirs.pt", cwd / "out", "data.image_size=[20,12]")
    assert about["thresholds"] == {} and "export with data.bins=" in capsys.readouterr().out

    model = onnx.load("out/model.onnx", load_external_data=False)
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, [entry.version for entry in model.opset_import]) == (6, [11])
    assert [port.name for port in model.graph.input] == ["data"] and len(model.graph.output) == 1
    assert model.graph.node[0].op_type == "Conv"
    assert not any(node.name.startswith(("Sub", "Mul", "_minus", "_mul")) for node in model.graph.node)
    assert b"iresnet.py" not in model.SerializeToString()

    weights, wanted = torch.load("out/backbone.pt", weights_only=True), backbone.float().state_dict()
    torch.testing.assert_close(weights, wanted, rtol=0, atol=0)
    assert all(weight.stride() == torch.empty(weight.shape).stride() for weight in weights.values())
    backbone.load_state_dict(weights, strict=True)
    pixels = torch.randint(256, (3, 3, 20, 12), dtype=torch.uint8)
    theirs = nn.functional.normalize(torch.from_numpy(answers(cwd / "out", data=pixels / 127.5 - 1)[0]))
    ours = Embedder.load("out", device="cpu", mirror=False)(pixels)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_the_weights_alone_remember_their_settings(translated, trained, faces, cwd):
    settings, files = ("mirror=false", "augment.std=0.3"), sorted(faces.glob("*/0.png"))
    run("export", trained, cwd / "out", "measure=false", *settings)
    alone = shutil.move("out/backbone.pt", "alone.pt")
    np.testing.assert_array_equal(Embedder.load(alone)(files), Embedder.load(trained, *settings)(files))


def test_thresholds_are_those_of_unmirrored_cosines(translated, trained, cwd, capsys):
    files = sorted(write_faces(cwd / "strangers", people=11).glob("*/*.png"))
    pairs = np.random.default_rng(0).integers(0, len(files), (300, 2))
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    same = pairs[:, 0] // 5 == pairs[:, 1] // 5
    write_bin(cwd / "mine.bin", [files[index].read_bytes() for index in pairs.ravel()], same.tolist())
    (measured,) = run("export", trained, cwd / "out", "data.bins=mine.bin")["thresholds"].values()

    cosines = reference(trained, files, mirror=False)[pairs].prod(1).sum(1)
    impostors = np.sort(cosines[~same])[::-1]
    assert (measured["same_pairs"], measured["different_pairs"]) == (same.sum(), len(impostors))
    assert [rate["far"] for rate in measured["at_far"]] == [0.1, 0.01]
    for rate in measured["at_far"]:
        assert rate["threshold"] == pytest.approx(impostors[int(rate["far"] * len(impostors))], abs=1e-5)
        assert rate["tar"] == pytest.approx((cosines[same] > rate["threshold"]).mean(), abs=1e-6)
    best = max(((cosines > threshold) == same).sum() for threshold in 1 - np.arange(400) / 200)
    assert ((cosines > measured["best_accuracy"]["threshold"]) == same).sum() == best
    assert measured["best_accuracy"]["chance"] == pytest.approx((~same).mean(), abs=1e-6)
    said = capsys.readouterr().out
    assert f" {(~same).mean():.4f}) at cosine" in said and " 0.1000) at cosine" in said


def test_a_run_whose_data_is_gone_is_exported_unless_thresholds_are_asked_for(
    translated, trained, cwd, capsys
):
    content = checkpoint(trained)
    content["fulgurite"]["settings"]["values"]["data.root"] = str(cwd / "gone")
    torch.save(content, "a.ckpt")
    assert run("export", "a.ckpt", cwd / "out", "augment.std=0.3")["thresholds"] == {}
    said = capsys.readouterr().out
    assert "No thresholds" in said and "where insightface applies 127.5" in said
    assert "does not exist" in refusal(capsys, "export", "checkpoint=a.ckpt", "measure=true")
    about = run("export", trained, cwd / "other", "measure=false", "opset=13")
    assert (about["thresholds"], about["onnx"]["opset"], about["onnx"]["ir_version"]) == ({}, 13, 7)


@pytest.mark.parametrize(
    ("fault", "words"), [("weight", "differs from torch's"), ("batch", "onnxruntime cannot run")]
)
def test_a_failed_check_leaves_nothing(translated, trained, cwd, capsys, fault, words):
    if fault == "batch":
        translated.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
    else:
        weight = max(translated.graph.initializer, key=lambda each: len(each.raw_data))
        weight.raw_data = (onnx.numpy_helper.to_array(weight) * np.float32(1.02)).tobytes()
    assert words in refusal(capsys, "export", f"checkpoint={trained}", "output_dir=out", "measure=false")
    assert not list(cwd.iterdir())


def test_an_opset_too_old_for_the_graph_is_refused(cwd):
    with pytest.raises(UserError, match="opset=12, as it has nodes such as LayerNormalization"):
        onnx_export.export_images_model(nn.LayerNorm(5), cwd / "a.onnx", 12, (4, 5), "out")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("opset=7", "opset=7 must be"),
        ("measure=often", "measure=often must be"),
        ("data.bins=gone.bin", "gone.bin"),
        ("data.bins=a.bin measure=false", "data.bins would be ignored"),
        ("output_dir=.", "already holds backbone.pt"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(trained, cwd, capsys, mistake, words):
    (cwd / "backbone.pt").write_bytes(b"mine")
    assert words in refusal(capsys, "export", f"checkpoint={trained}", *mistake.split())
    assert contents(cwd) == {cwd / "backbone.pt": b"mine"}


def docs_example(page):
    """Run it, and give its variables."""
    example, _ = docs_examples(page)
    exec(example, names := {})
    return names


def write_photos():
    """For the example: a large one that its EXIF tag turns, and a small one."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(noise(7, 9, 3)).resize((301, 190)).save("a.jpg", exif=exif)
    Image.fromarray(noise(23, 31, 3)).save("b.jpg")
    return ["a.jpg", "b.jpg"]


@pytest.mark.slow
@pytest.mark.parametrize("resize", [False, True])
def test_a_second_size_is_in_the_graph_so_the_example_gives_the_embedders_result(resize, trained, cwd):
    """Without resizing, the rows are cropped and the columns padded, both by an odd number."""
    sizes = (
        "data.image_size=[18,8]",
        "augment.size=[13,11]",
        f"augment.resize={resize}",
        "augment.mean=[0.3,0.5,0.6]",
    )
    about = run("export", trained, cwd / "deployed", *sizes)
    assert (about["onnx"]["opset"], about["onnx"]["inputs"]) == (11, {"data": ["batch", 3, 18, 8]})
    assert (about["preprocessing"]["then"], about["preprocessing"]["size"]) == (None, [18, 8])
    expected = Embedder.load(trained, *sizes, device="cpu", mirror=False)(write_photos())
    names = docs_example("export.md")
    np.testing.assert_allclose([names["first"], names["second"]], expected, atol=1e-4)


def test_the_docs_example_runs(exported, trained, faces, cwd):
    shutil.copytree(exported[0], "deployed")
    files = [shutil.copy(faces / f"person{n}/0.png", name) for n, name in enumerate(["a.jpg", "b.jpg"])]
    names = docs_example("export.md")
    first, second = reference(trained, files, mirror=False)
    assert names["cosine"] == pytest.approx(first @ second, abs=1e-5)
