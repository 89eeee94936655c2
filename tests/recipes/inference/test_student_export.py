import copy
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from fulgurite.recipes import Detector
from fulgurite.recipes.inference import onnx_export

from ..running import refusal
from ..wsddn.model.test_trunks import write_dinov2
from .detectors import NAMES, assert_same, save_detector, scene
from .models import docs_examples, run


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The checkpoint, the folder, its description, and the graph as torch gave it."""
    folder, graphs, translate = tmp_path_factory.mktemp("student"), [], onnx_export._translate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            onnx_export, "_translate", lambda *a: graphs.append(translate(*a)) or copy.deepcopy(graphs[0])
        )
        checkpoint = save_detector(folder / "a.ckpt")
        return checkpoint, folder / "out", run("export", checkpoint, folder / "out"), graphs[0]


def found_by(folder, images):
    """Also holds the padding to what the manual says."""
    outputs = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"images": np.stack(images)})
    for boxes, scores, labels, count in zip(*outputs, strict=True):
        assert not boxes[count:].any() and not scores[count:].any() and (labels[count:] == -1).all()
        yield {"boxes": boxes[:count], "scores": scores[:count], "labels": labels[:count]}


def test_the_file_goes_from_images_to_the_detectors_boxes(exported):
    checkpoint, folder, about, _ = exported
    assert (about["stage"], about["class_names"], about["thresholds"]) == ("student", NAMES, [0.7, 0.5, 0.6])
    assert about["onnx"]["inputs"] == {"images": ["batch", "height", "width", 3]}
    rows = ["batch", 102]
    assert about["onnx"]["outputs"] == {
        "boxes": [*rows, 4],
        "scores": rows,
        "labels": rows,
        "count": ["batch"],
    }
    onnx.checker.check_model(model := onnx.load(folder / "model.onnx"), full_check=True)
    assert [entry.domain for entry in model.opset_import] == [""] and not model.functions
    detect = Detector.load(checkpoint, device="cpu")
    for size in [(56, 112), (28, 56), (112, 112)]:  # at which resizing rounds as Pillow does
        images = [scene(*size), 255 - scene(*size)]
        for given, wanted in zip(found_by(folder, images), detect(images), strict=True):
            assert_same(given, wanted)
            assert wanted["names"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("thresholds", "settings", "count"),
    [
        ((1.0, 1.0, 1.0), (), 0),
        ((0.0, 0.0, 0.0), ("test.detections=1", "student.nms=0"), 3),  # each class keeps its top box
        ((0.0, 0.0, 0.0), ("student.size=8", "student.nms=1", "opset=20"), 12),  # fewer scores than rows
    ],
)
def test_the_limits_of_thresholds_and_rows(thresholds, settings, count, cwd):
    side, _ = run("export", save_detector("a.ckpt", thresholds=thresholds), cwd / "out", *settings)["size"]
    (given,) = found_by(cwd / "out", [image := scene(side, 2 * side)])
    assert_same(given, Detector.load("a.ckpt", *settings[:2], device="cpu")(image))
    assert len(given["scores"]) == count


@pytest.mark.slow
def test_a_dinov2_student_needs_only_its_checkpoint(cwd):
    write_dinov2(cwd / "dino")
    save_detector("a.ckpt", "backbone=dinov2", "backbone.name=dino", thresholds=(0.1, 0.2, 0.3))
    shutil.rmtree("dino")
    run("export", "a.ckpt", cwd / "out")
    (given,) = found_by(cwd / "out", [scene(56, 112)])
    assert_same(given, Detector.load("a.ckpt", device="cpu")(scene(56, 112)))
    assert len(given["scores"])


def change_constant(graph, is_it, factor):
    (constant,) = [each for each in graph.initializer if is_it(onnx.numpy_helper.to_array(each))]
    constant.raw_data = (onnx.numpy_helper.to_array(constant) * np.float32(factor)).tobytes()


@pytest.mark.parametrize(
    ("fault", "output"),
    [("resizing", "stretched"), ("mean", "cell_"), ("nms", "boxes"), ("threshold", "boxes")],
)
def test_the_check_finds_a_fault_in_each_part(exported, fault, output, cwd, monkeypatch, capsys):
    model = copy.deepcopy(exported[3])
    nodes = {node.op_type: node for node in model.graph.node}
    if fault == "resizing":
        for attribute in nodes["Resize"].attribute:
            if attribute.name in ("antialias", "exclude_outside"):
                attribute.i = 0
    elif fault == "nms":
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([0.6]), "looser"))
        nodes["NonMaxSuppression"].input[3] = "looser"
    else:
        first = {"mean": 123.675, "threshold": 0.7}[fault]
        change_constant(model.graph, lambda x: x.size == 3 and np.isclose(x.flat[0], first), 1.05)
    monkeypatch.setattr(onnx_export, "_translate", lambda *_: model)
    assert f"onnxruntime's {output}" in refusal(
        capsys, "export", f"checkpoint={exported[0]}", "output_dir=out"
    )
    assert not list(cwd.iterdir())


def test_the_docs_example_runs(exported, cwd):
    shutil.copytree(exported[1], "deployed")
    Image.fromarray(scene(56, 112)).save("a.jpg")
    exec(docs_examples("export.md")[-1], names := {})
    assert names["name"] == Detector.load(exported[0], device="cpu")("a.jpg")["names"][-1]
