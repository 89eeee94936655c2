"""``fulgurite export``: a classifier as ONNX, with its classes' names."""

from ..config.planning import Plan
from ..inference.network import Network
from ..inference.onnx_export import DESCRIPTION, MODEL, checked_opset, export_images_model
from ..inference.results import results, write_description
from .classifier import Classifier


def export(plan: Plan) -> None:
    opset = checked_opset(plan)
    with results(plan, (MODEL, DESCRIPTION)) as folder:
        network = Network(plan)
        classifier = Classifier(plan, network)
        size = network.image_sizes.model_input
        about = {
            "onnx": export_images_model(classifier, folder / MODEL, opset, size, "logits"),
            "preprocessing": network.preprocessing(),
            "softmax": classifier.has_probabilities,
            "class_names": classifier.class_names,
        }
        write_description(folder / DESCRIPTION, plan, about)
