"""``fulgurite export``: a classifier as ONNX, with its classes' names."""

from ..config.planning import Plan
from ..inference.network import Network
from ..inference.onnx_export import DESCRIPTION, MODEL, checked_opset, export_images_model
from ..inference.results import results, write_description
from .classifier import Logits


def export(plan: Plan) -> None:
    assert plan.checkpoint
    opset = checked_opset(plan)
    with results(plan, (MODEL, DESCRIPTION)) as folder:
        network = Network(plan)
        model, multi_label = Logits(plan, network), bool(plan.config["data"]["multi_label"])
        has_probabilities = plan.choices["loss"] != "svm"
        size = network.image_sizes.model_input
        about = {
            "onnx": export_images_model(model, folder / MODEL, opset, size, "logits"),
            "preprocessing": network.preprocessing(),
            "multi_label": multi_label,
            "softmax": has_probabilities and not multi_label,
            "sigmoid": has_probabilities and multi_label,
            "class_names": plan.checkpoint.class_names,
        }
        write_description(folder / DESCRIPTION, plan, about)
