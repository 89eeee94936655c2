"""The text of ``--help``, from the shared commands' own and from each recipe's."""

import textwrap

from .. import registry
from ..config.composition import groups

# A summary, lines of examples, and after an empty line the common keys.
_SHARED = {
    "train": """Train a recipe, or continue a run.
fulgurite train resume=outputs/RUN trainer.max_epochs=30  # RUN: the folder that a run printed

data.root  data.batch_size  output_dir  seed  resume  checkpoint_minutes  optimizer.lr
trainer.max_epochs  trainer.devices  trainer.precision  logger.offline""",
    "eval": """Measure a checkpoint.
fulgurite eval checkpoint=outputs/RUN                        # last.ckpt, on the run's validation data
fulgurite eval checkpoint=outputs/RUN data.root=more_photos  # classes are matched by name

checkpoint  data.root  data.batch_size  output_dir  trainer.devices  logger.offline""",
    "predict": """Run a checkpoint on images: embeddings, classes or detections, as its recipe gives.
fulgurite predict checkpoint=outputs/RUN input=photos  # an image, or any folder of them

checkpoint  input  output_dir  data.batch_size  trainer.accelerator""",
    "export": """Write a checkpoint's model as ONNX, checked against torch, with a JSON of how to use it.
fulgurite export checkpoint=outputs/RUN output_dir=deployed

checkpoint  output_dir  opset""",
    "check": """Read all of a recipe's data without training, list its problems, and write dataset.json.
\n\ndata.root  output_dir""",
    "preview": """Draw a recipe's augmentation on a few images, and print the picture's path.
\n\ndata.root  output_dir  seed  augment.crop_area  augment.crop_aspect
augment.flip  augment.degrees  augment.padding  augment.erase  augment.probability""",
}


def summaries() -> dict[str, str]:
    """Every command, with a line on what it does."""
    own = {name: next(iter(registry.providers(name).values())).summary for name in registry.commands()}
    shared = {name: text.partition("\n")[0] for name, text in _SHARED.items()}
    return shared | {name: summary for name, summary in own.items() if name not in shared}


def epilog(command: str) -> str:
    """The command's examples and common keys, and the groups' options."""
    shared_examples, _, shared_keys = _SHARED.get(command, "").partition("\n")[2].partition("\n\n")
    examples, keys = [shared_examples], [shared_keys]
    for name, spec in registry.recipes().items():
        own_examples, _, own_keys = spec.help.get(command, "").partition("\n\n")
        examples.append(own_examples)
        keys.append(own_keys and f"{name}:\n{textwrap.indent(own_keys, '  ')}")
    options = [f"{group}={'|'.join(options)}" for group, options in groups().items()]
    sections = {"examples": examples, "common keys (--cfg job shows all)": keys, "groups": options}
    return "\n\n".join(
        f"{title}:\n" + textwrap.indent("\n".join(part.strip("\n") for part in parts if part), "  ")
        for title, parts in sections.items()
        if any(parts)
    )
