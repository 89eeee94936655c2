"""ONNX embedders: run as they are, refused, fetched, or trained further."""

import hashlib
import json
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

from fulgurite.recipes import Embedder
from fulgurite.recipes.checkpoints.onnx_iresnet import unfold_norms
from fulgurite.recipes.checkpoints.thresholds import validated_threshold
from fulgurite.recipes.cli import main
from fulgurite.recipes.config import planning
from fulgurite.recipes.data.images.sizes import ImageSizes
from fulgurite.recipes.errors import UserError
from fulgurite.recipes.training.components import build_augment, build_backbone

from .. import running
from ..inference.models import noise
from . import graphs
from .graphs import linear_model
from .opening import assert_same_direction, network, refusal
from .references import inputs_of

pytestmark = pytest.mark.usefixtures("cwd")
USUAL = ("preprocess.mean=127.5", "preprocess.std=127.5", "preprocess.bgr=false")
RAW = ("preprocess.mean=0", f"preprocess.std={1 / 255}", "preprocess.bgr=false")
PIXELS = noise(5, 13, 11, 3)


def product(images, matrix):
    return images.flatten(1).numpy() @ matrix


@pytest.mark.parametrize(
    ("typed", "mean", "std"),
    [
        ("127.5 128", 127.5, 128.0),
        ("0.5 0.5", 127.5, 127.5),
        ("0 1", 0.0, 255.0),
        ("0 0.00392156863", 0.0, 1.0),
        ("0 255", 0.0, 255.0),
        ("[123,117,104] 1", [123.0, 117, 104], 1.0),
        ("[0.4,0.2,0.6] [0.2,0.4,0.2]", [102.0, 51, 153], [51.0, 102, 51]),
    ],
)
def test_the_input_is_prepared_as_typed(typed, mean, std):
    matrix = linear_model("a.onnx")
    overrides = [f"preprocess.{key}={x}" for key, x in zip(("mean", "std"), typed.split(), strict=True)]
    embeddings = network("a.onnx", *overrides, "preprocess.bgr=true").embed(PIXELS)
    assert_same_direction(embeddings, product(inputs_of(PIXELS, mean, std, bgr=True), matrix))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ((), "preprocess.mean=0.5 preprocess.std=0.5 preprocess.bgr=false"),
        (USUAL[:2], "such as: preprocess.bgr=false"),
        ((*USUAL, "preprocess.std=0.0078"), "no one scale"),
        ((*USUAL, "preprocess.mean=[1,2]"), "three for red"),
        ((*USUAL, "augment.mean=0.5"), "same thing"),
        ((*USUAL, "data.image_size=112"), "takes 13×11"),
        ((*USUAL, "backbone=iresnet50"), "whole network"),
    ],
)
def test_what_is_unknown_or_at_odds_is_asked_for(overrides, words):
    linear_model("a.onnx")
    assert words in refusal("a.onnx", *overrides)


@pytest.mark.parametrize(
    "form", ["batch 1", "batch 3", "reshapes to 1", "with a norm", "1×1 map", "open size"]
)
def test_any_batch_and_output_will_do(form):
    end = {
        "reshapes to 1": lambda b, x: [b.node("Reshape", x, [1, -1])],
        "with a norm": lambda b, x: [b.node("ReduceL2", x, axes=[1]), x],
        "1×1 map": lambda b, x: [b.node("Unsqueeze", x, axes=[2, 3])],
    }.get(form)
    matrix = linear_model("a.onnx", ({"batch 1": 1, "batch 3": 3}.get(form, "n"), 3, 13, 11), end=end)
    if form == "open size":
        model = onnx.load("a.onnx")
        model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
        onnx.save(model, "a.onnx")
        assert "Add the size" in refusal("a.onnx", *USUAL)
        assert "cannot take images" in refusal("a.onnx", *USUAL, "data.image_size=[12,11]")
    embeddings = network("a.onnx", *USUAL, "data.image_size=[13,11]").embed(PIXELS)
    assert_same_direction(embeddings, product(inputs_of(PIXELS), matrix))


def test_channels_may_come_last_as_bytes_or_be_one():
    options = {"start": lambda b, x: b.node("Cast", x, to=1), "dtype": onnx.TensorProto.UINT8}
    matrix = linear_model("last.onnx", ("n", 13, 11, 3), **options)
    for typed in (RAW, RAW[2:]):
        assert_same_direction(network("last.onnx", *typed).embed(PIXELS), PIXELS.reshape(5, -1) @ matrix)
    assert "takes uint8" in refusal("last.onnx", *USUAL)
    matrix, grey = linear_model("grey.onnx", ("n", 1, 13, 11)), PIXELS @ [0.299, 0.587, 0.114]
    assert_same_direction(network("grey.onnx", *RAW[:2]).embed(PIXELS), grey.reshape(5, -1) @ matrix)


@pytest.mark.parametrize("names", [("features", "embedding"), ("patch_embed", "embedding"), ("x", "feat")])
def test_of_several_vectors_the_name_chooses(names):
    def end(b, x):
        return [b.node("Neg", x, name=names[0]), b.node("Identity", x, name=names[1])]

    matrix = linear_model("a.onnx", end=end)
    assert_same_direction(network("a.onnx", *USUAL).embed(PIXELS), product(inputs_of(PIXELS), matrix))


@pytest.mark.parametrize("is_installed", [True, False])
def test_on_a_gpu_onnxruntime_is_asked_for_that_one(is_installed, monkeypatch, caplog):
    matrix, asked, real = linear_model("a.onnx"), [], onnxruntime.InferenceSession
    embedder = network("a.onnx", *USUAL).backbone

    def session(source, options, providers):
        asked.append(providers)
        names = [each if isinstance(each, str) else each[0] for each in providers]
        return SimpleNamespace(run=real(source, options, providers[-1:]).run, get_providers=lambda: names)

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    if is_installed:
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    else:
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setitem(embedder._buffers, "digest", SimpleNamespace(device=torch.device("cuda", 1)))
    np.testing.assert_allclose(embedder(inputs_of(PIXELS)), product(inputs_of(PIXELS), matrix), atol=1e-5)
    ((first, *_),) = asked
    assert first[1]["device_id"] == 1 if is_installed else first == "CPUExecutionProvider"
    assert ("runs on the CPU" in caplog.text) != is_installed


def test_a_112_by_96_model_gets_the_middle_of_a_square_crop(cwd):
    matrix, square = linear_model("a.onnx", ("n", 3, 112, 96)), noise(1, 112, 112, 3)
    Image.fromarray(square[0]).save("square.png")
    Image.fromarray(square[0, :, 8:104]).save("narrow.png")
    embeddings = Embedder.load("a.onnx", *USUAL, mirror=False)(["square.png", "narrow.png"])
    assert_same_direction(embeddings, product(inputs_of(square[[0, 0], :, 8:104]), matrix))


def test_a_graph_from_mxnet_normalises_for_itself():
    def start(b, x):
        return b.node("Mul", b.node("Sub", x, [127.5]), [1 / 128])

    matrix = linear_model("a.onnx", (1, 3, 112, 112), start=start, weights_as_inputs=True)
    pixels = noise(2, 112, 112, 3)
    assert_same_direction(network("a.onnx").embed(pixels), product(inputs_of(pixels), matrix))
    linear_model("b.onnx", (1, 3, 112, 112), start=lambda b, x: b.node("Mul", b.node("Sub", x, [0.5]), [2.0]))
    assert "does not say" in refusal("b.onnx")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shape": ("n", 20)}, "not one batch of images"),
        ({"width": 3}, "not a vector for each image"),
        ({"end": lambda b, x: [b.node("Reshape", x, [0, 3, 3])]}, "not a vector for each image"),
        ({"end": lambda b, x: [b.node("Unsqueeze", x, axes=[2])]}, "not a vector for each image"),
        ({"end": lambda b, x: [b.node("Softmax", x)]}, "probabilities of classes"),
        ({"end": lambda b, x: [x, b.node("Neg", x)]}, "more than one could be the embedding"),
        ({"end": lambda b, x: [b.node("Sub", x, b.node("ReduceMean", x, axes=[0]))]}, "eval()"),
        ({"end": lambda b, x: [b.node("Mul", x, b.node("RandomNormalLike", x))]}, "eval()"),
        ({"end": lambda b, x: [b.node("Unheard", x)]}, "onnxruntime cannot open"),
    ],
)
def test_a_file_that_is_no_embedder_is_refused_and_nothing_is_written(options, words, cwd, capsys):
    linear_model("a.onnx", **options)
    assert words in running.refusal(capsys, "predict", "checkpoint=a.onnx", "input=.")
    assert [path.name for path in cwd.iterdir()] == ["a.onnx"]


@pytest.mark.parametrize("keep", [0, 500])
def test_a_file_that_is_cut_short_is_refused(keep, cwd):
    linear_model(path := cwd / "a.onnx")
    path.write_bytes(path.read_bytes()[:keep])
    assert "cut short" in refusal(path)


def test_weights_may_lie_in_a_second_file(cwd):
    matrix = linear_model("a.onnx")
    onnx.save(onnx.load("a.onnx"), "b.onnx", save_as_external_data=True, location="b.data")
    assert_same_direction(network("b.onnx", *USUAL).embed(PIXELS), product(inputs_of(PIXELS), matrix))
    (cwd / "inner").mkdir()
    model = onnx.load("b.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../b.data"
    onnx.save(model, "inner/c.onnx")
    assert "weights in ../b.data" in refusal("inner/c.onnx", *USUAL)
    (cwd / "b.data").write_bytes((cwd / "b.data").read_bytes()[:99])
    assert "weights in b.data" in refusal("b.onnx", *USUAL)
    (cwd / "b.data").unlink()
    assert "weights in b.data" in refusal("b.onnx", *USUAL)


def test_the_fingerprint_follows_the_embeddings_and_not_the_name():
    linear_model("a.onnx")
    linear_model("other.onnx", width=10)
    shutil.copy("a.onnx", "copy.onnx")
    first = network("a.onnx", *USUAL).fingerprint
    assert network("copy.onnx", *USUAL, "preprocess.mean=0.5", "preprocess.std=0.5").fingerprint == first
    changes = ("preprocess.bgr=true", "preprocess.std=128", "mirror=true")
    others = [network("other.onnx", *USUAL), *(network("a.onnx", *USUAL, each) for each in changes)]
    assert len({first, *(each.fingerprint for each in others)}) == 5


def test_eval_and_predict_run_it_and_export_does_not(faces, cwd, capsys):
    matrix, model = (
        linear_model("a.onnx", (1, 3, 13, 11)),
        ["checkpoint=a.onnx", *USUAL, "data.num_workers=0"],
    )
    assert main(["eval", *model, f"data.root={faces}", "output_dir=eval", "logger=csv", "trainer=cpu"]) == 0
    assert running.metrics(cwd / "eval")["val/accuracy"] > 0.7
    assert main(["predict", *model, f"input={faces}", "output_dir=out", "mirror=false"]) == 0
    pixels = np.stack([Image.open(faces / name) for name in np.load("out/names.npy")])
    assert_same_direction(np.load("out/embeddings.npy"), product(inputs_of(pixels), matrix))
    assert "ONNX already" in running.refusal(capsys, "export", *model)


def test_a_run_states_its_threshold_and_takes_no_preprocess(trained):
    figures = running.metrics(trained, "val/threshold")
    assert Embedder.load(trained)._network.stored_threshold == pytest.approx(max(figures.values()))
    with pytest.raises(UserError, match="model from elsewhere"):
        Embedder.load(trained, "preprocess.bgr=true")


def test_a_run_on_several_bins_states_the_first_ones_threshold():
    figures = {"val/lfw/threshold": 0.2, "val/lfw/threshold_at_far_1e-3": 0.3, "val/cfp/threshold": 0.4}
    for own, expected in [({}, 0.3), ({"val/threshold": 0.1}, 0.1)]:
        assert validated_threshold({"callbacks": {"Tracker": {"figures": figures | own}}}) == expected


@pytest.mark.slow
def test_an_exported_model_needs_no_settings(trained, cwd):
    line = ["export", f"checkpoint={trained}", "output_dir=out", "data.num_workers=0", "data.align=false"]
    assert main(line) == 0
    shutil.copy("out/model.onnx", "alone.onnx")
    run, exported, bare = (Embedder.load(each)._network for each in (trained, "alone.onnx", "out"))
    np.testing.assert_allclose(exported.embed(PIXELS), run.embed(PIXELS), atol=1e-5)
    best = json.loads((cwd / "out/model.json").read_text())["thresholds"]["validation"]["best_accuracy"]
    assert exported.stored_threshold == bare.stored_threshold >= best["threshold"]
    assert bare.fingerprint == run.fingerprint
    assert planning.plan("eval", ["checkpoint=alone.onnx"]).config["data"]["align"] is False


def test_a_description_beside_the_file_is_followed(cwd):
    matrix = linear_model("model.onnx")
    steps = {"mean": [1, 2, 3], "std": [60, 70, 80], "fit": "stretch", "size": [13, 11]}
    about = {"version": 1, "recipe": "face", "onnx": {}, "preprocessing": steps}
    (cwd / "model.json").write_text(json.dumps(about))
    expected = product(inputs_of(PIXELS, [1.0, 2, 3], [60.0, 70, 80]), matrix)
    assert_same_direction(network("model.onnx").embed(PIXELS), expected)
    wrong = [({"preprocessing": steps | {"std": [x, 1, 1]}}, "does not say") for x in ("1", None, 0, np.nan)]
    for change, words in [({"version": 2}, "Upgrade"), ({"class_names": ["cat"]}, "no embedder"), *wrong]:
        (cwd / "model.json").write_text(json.dumps(about | change))
        assert words in refusal("model.onnx")


def test_sface_is_fetched_once_and_only_with_its_checksum(monkeypatch, cwd):
    matrix, downloads = linear_model(file := cwd / "hub.onnx", (1, 3, 13, 11)), []

    def download(*names, force_download):
        downloads.append(names)
        return str(file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: str(file) if downloads else None)
    assert "so it was not used" in refusal("sface")
    checksum = hashlib.sha256(file.read_bytes()).hexdigest()
    monkeypatch.setattr("fulgurite.recipes.checkpoints.onnx_models.SFACE_SHA256", checksum)
    for sface in (network("sface"), network(file)):
        assert_same_direction(sface.embed(PIXELS), product(inputs_of(PIXELS, 0.0, 1.0), matrix))
        assert sface.stored_threshold == 0.363
    assert planning.plan("eval", ["checkpoint=sface"]).config["checkpoint"] == "sface"
    assert downloads == [("opencv/face_recognition_sface", "face_recognition_sface_2021dec.onnx")]


def test_without_the_hub_sface_can_be_fetched_by_hand(monkeypatch):
    def download(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    assert "no network\nDownload face_recognition_sface_2021dec.onnx" in refusal("sface")


def start_of_finetuning(path, *overrides):
    plan = planning.plan("train", ["preset=finetune", f"weights={path}", *overrides])
    sizes = ImageSizes.of(plan.config)
    return build_augment(plan, sizes).eval(), build_backbone(plan, image_size=sizes.model_input).eval()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["plain", "folded", "from_mxnet"])
def test_an_iresnet_starts_finetuning_as_what_it_was(form):
    size, typed = (112, ()) if form == "plain" else (16, RAW if form == "from_mxnet" else USUAL)
    path = graphs.iresnet("r18.onnx", size, **({} if form == "plain" else {form: True}))
    augment, backbone = start_of_finetuning(path, *typed)
    pixels = noise(1 if form == "plain" else 8, size, size, 3)
    expected = graphs.run(path, inputs_of(pixels, *(0.0, 1.0) * (form == "from_mxnet")).contiguous())
    with torch.no_grad():
        images = augment(torch.from_numpy(pixels).permute(0, 3, 1, 2))
        np.testing.assert_allclose(backbone(images), expected, atol=1e-3)
        if form == "folded":
            unfold_norms(backbone, images)
            np.testing.assert_allclose(backbone.eval()(images), expected, atol=1e-3)
            for module in (backbone.bn1, backbone.layer2[0].bn3, backbone.features):
                module.train()
            np.testing.assert_allclose(backbone(images), expected, atol=1e-3)


@pytest.mark.slow
def test_an_iresnet_is_trained_further(faces, cwd):
    graphs.iresnet("r18.onnx", 16, folded=True)
    line = ["train", "preset=finetune", "weights=r18.onnx", *USUAL, f"data.root={faces}", "output_dir=run"]
    tiny = ["trainer=cpu", "trainer.max_steps=2", "logger=csv", "data.batch_size=4", "data.num_workers=0"]
    assert main([*line, *tiny, "finetune.frozen_epochs=0", "optimizer.lr=1e-4", "data.holdout=0.2"]) == 0
    pixels = noise(2, 16, 16, 3)
    before, after = network("r18.onnx", *USUAL).embed(pixels), network("run").embed(pixels)
    assert 0 < abs(before - after).max() < 0.1
    assert (running.checkpoint(cwd / "run")["state_dict"]["backbone.bn1.running_var"] != 1 - 1e-5).all()


def test_only_an_iresnet_can_be_trained_further():
    linear_model("a.onnx")
    with pytest.raises(UserError, match="not those of an IResNet"):
        start_of_finetuning("a.onnx", *USUAL)
    with pytest.raises(UserError, match="gives other embeddings"):  # the same shapes, and another stride
        start_of_finetuning(graphs.iresnet("b.onnx", 32, last_stride=3), *USUAL)
