"""The ``fulgurite`` command. torch is imported only once there is work for it, so help comes at once."""

import argparse
import io
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata

from omegaconf import OmegaConf

from .commands.multirun import run_jobs
from .config import overrides, planning
from .errors import Stopped, UserError
from .system import out_of_memory, signals
from .training.distributed import launch

COMMANDS = {
    "train": (
        "Train a recipe, or continue a run.",
        """examples:
  fulgurite train recipe=face                       # the built-in set, on any machine
  fulgurite train recipe=face data.root=faces       # your images, a folder for each identity
  fulgurite train preset=ms1mv3 data.root=ms1m      # insightface's RecordIO, with its published settings
  fulgurite train preset=finetune weights=backbone.pt data.root=faces
  fulgurite train recipe=face data.root=faces margin=adaface head.warmup_epochs=1
  fulgurite train recipe=face data.root=faces trainer=ddp head.sample_rate=0.1  # millions of identities
  fulgurite train recipe=classify                   # handwritten digits, on any machine
  fulgurite train recipe=classify data.root=photos  # your photos, a folder for each class
  fulgurite train recipe=classify data.root=photos loss=svm backbone.name=convnext_tiny
  fulgurite train recipe=wsddn                      # a detector from tags alone, on generated scenes
  fulgurite train recipe=wsddn data.root=photos     # tagged photos: a CSV, a folder a class, COCO or VOC
  fulgurite train recipe=wsddn preset=voc07_fast data.root=VOCdevkit
  fulgurite train resume=outputs/RUN trainer.max_epochs=30  # RUN: the folder that a run printed
  fulgurite train -m recipe=face margin=arcface,cosface

common keys (--cfg job shows all):
  data.root  data.val_root  data.pairs  data.batch_size  data.image_size  output_dir  seed  resume
  data.holdout  data.fit  backbone.name  backbone.pretrained  augment.crop_area  augment.erase
  data.images  data.proposals  data.group_by  data.negative_tags  data.scales
  data.bins  data.query  data.gallery  mirror  weights  fuse  compile  cuda_graphs
  head.sharded  head.sample_rate  head.warmup_epochs  margin.scale  checkpoint_minutes
  optimizer.lr  trainer.max_epochs  trainer.devices  trainer.precision  logger.offline""",
    ),
    "eval": (
        "Measure a checkpoint.",
        """examples:
  fulgurite eval checkpoint=outputs/RUN                        # last.ckpt, on the run's validation data
  fulgurite eval checkpoint=outputs/RUN/checkpoints/best.ckpt data.root=faces data.pairs=pairs.txt
  fulgurite eval checkpoint=outputs/RUN data.root=more_photos  # classes are matched by name
  fulgurite eval checkpoint=backbone.pt data.bins=lfw.bin      # arcface_torch's weights
  fulgurite eval checkpoint=outputs/RUN data.ijb=ijb/IJBC
  fulgurite eval checkpoint=outputs/RUN data.query=query data.gallery=gallery  # Recall@k and mAP

common keys (--cfg job shows all):
  checkpoint  data.root  data.pairs  data.bins  data.ijb  data.query  data.gallery  mirror
  data.batch_size  output_dir  trainer.devices  logger.offline""",
    ),
    "predict": (
        "Run a checkpoint on images: embeddings, classes or detections, as its recipe gives.",
        """examples:
  fulgurite predict checkpoint=outputs/RUN input=photos  # an image, or any folder of them
  fulgurite predict checkpoint=backbone.pt input=photos landmarks=points.csv
  fulgurite predict checkpoint=outputs/RUN input=photos threshold=0.3 draw=50 output_dir=found
  fulgurite predict checkpoint=outputs/RUN input=photos tags=tags.csv  # also a COCO set to train on

common keys (--cfg job shows all):
  checkpoint  input  output_dir  data.proposals  data.batch_size  trainer.accelerator
  landmarks  face: a table of five points a face, to align by
  top        classify: how many classes to list for an image
  tags       wsddn: the photos' tags, in any form that data.root takes
  threshold  wsddn: one score for all classes; by default each has its own, chosen on held-out tags
  draw       wsddn: how many photos to draw; by default all""",
    ),
    "export": (
        "Write a checkpoint's model as ONNX, checked against torch, with a JSON of how to use it.",
        """examples:
  fulgurite export checkpoint=outputs/RUN output_dir=deployed
  fulgurite export checkpoint=backbone.pt data.bins=lfw.bin  # arcface_torch's weights, with thresholds

common keys (--cfg job shows all):
  checkpoint  output_dir  opset  data.root  data.bins  data.pairs
  measure    face: false leaves out the cosine thresholds, and needs no validation data""",
    ),
    "pack": (
        "Pack identity folders or a list into RecordIO, and a pair list into a verification .bin.",
        """examples:
  fulgurite pack data.root=faces output_dir=packed       # train.rec, train.idx and property
  fulgurite pack data.root=photos landmarks=points.csv   # aligned to the 112×112 template
  fulgurite pack data.val_root=lfw data.pairs=pairs.txt  # a .bin

common keys (--cfg job shows all):
  data.root  data.val_root  data.pairs  data.image_size  data.num_workers  output_dir  landmarks  quality""",
    ),
    "check": (
        "Read all of a recipe's data without training, list its problems, and write dataset.json.",
        """examples:
  fulgurite check recipe=face data.root=faces
  fulgurite check recipe=classify data.root=photos output_dir=checked
  fulgurite check recipe=wsddn data.root=VOCdevkit data.proposals=boxes.mat  # with the proposals' recall

common keys (--cfg job shows all):
  data.root  data.val_root  data.pairs  data.bins  data.images  data.proposals  output_dir""",
    ),
    "propose": (
        "Make region proposals for wsddn by selective search, on all cores. Repeat it to continue.",
        """examples:
  fulgurite propose data.root=photos  # train and predict do this too, where there are none
  fulgurite propose data.root=photos propose.max_side=500 data.num_workers=4

common keys (--cfg job shows all):
  data.root  data.images  data.num_workers  propose.max_side  output_dir""",
    ),
    "preview": (
        "Draw a recipe's augmentation on a few images, and print the picture's path.",
        """examples:
  fulgurite preview recipe=classify data.root=photos  # any folder of images, with classes or without
  fulgurite preview recipe=classify data.root=photos augment.degrees=15 augment.erase=0.5
  fulgurite preview recipe=face data.root=faces augment=strong seed=1

common keys (--cfg job shows all):
  data.root  data.image_size  data.fit  output_dir  seed  augment.crop_area  augment.crop_aspect
  augment.flip  augment.degrees  augment.padding  augment.erase  augment.probability""",
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command line and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot spell must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)  # lets overrides stand on both sides of a flag
    if arguments.command is None:
        parser.print_help()
        if rest:
            _say(f"\nerror: {rest[0]} is not a command. Start with one of: {', '.join(COMMANDS)}.")
        return 2 if rest else 0
    launch.follow_first_rank()
    with signals.handled():
        try:
            return _run(arguments, rest)
        except Stopped as stop:
            if stop.message:
                _say(stop.message)
            return stop.status
        except KeyboardInterrupt:
            return 130
        except Exception as error:
            if signals.has_cut_in():
                return 128 + signals.received()
            if not isinstance(error, UserError):
                raise
            if not launch.hand_over(str(error)):
                _say(f"error: {error}")
            return 1


def _say(words: str) -> None:
    with suppress(OSError):  # the log may be on the disk that is full
        print(words, file=sys.stderr, flush=True)


def _run(arguments: argparse.Namespace, rest: Sequence[str]) -> int:
    jobs = overrides.expand([*arguments.overrides, *rest], multirun=arguments.multirun)
    plans = [planning.plan(arguments.command, job) for job in jobs]
    if arguments.cfg:
        print(*(OmegaConf.to_yaml(plan.config) for plan in plans), sep="---\n", end="")
        return 0
    for plan in plans:
        plan.require_complete()
    if arguments.multirun:
        return run_jobs(jobs, plans)
    try:
        _carry_out(plans[0], jobs[0])
    except UserError:
        raise
    except Exception as error:
        if words := out_of_memory.explain(error, arguments.command, plans[0].config):
            raise UserError(words) from error
        raise
    return 0


def _carry_out(plan: planning.Plan, job: Sequence[str]) -> None:
    if plan.command in ("train", "eval"):
        from .commands.runner import run

        run(plan, job)
    elif plan.command == "preview":
        from .inspection.preview import preview

        preview(plan)
    else:
        from .commands.dispatch import hand_to_recipe

        hand_to_recipe(plan)


def _version() -> str:
    try:
        return metadata.version("fulgurite")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _parser() -> argparse.ArgumentParser:
    groups = "\n".join(f"  {group}={'|'.join(options)}" for group, options in planning.groups().items())
    groups = f"groups:\n{groups}"
    parser = argparse.ArgumentParser(
        prog="fulgurite",
        description="Train and measure models on fused Triton ops. Settings are Hydra overrides: KEY=VALUE.",
        epilog=f"{COMMANDS['train'][1]}\n\n{groups}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"fulgurite {_version()}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, (summary, guide) in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"{guide}\n\n{groups}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_argument(
            "overrides", nargs="*", metavar="KEY=VALUE", help="a setting or a group's option"
        )
        command.add_argument(
            "-m", "--multirun", action="store_true", help="run a job for each combination of KEY=A,B values"
        )
        command.add_argument("-c", "--cfg", choices=["job"], help="print the settings and run nothing")
        command.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # Hydra's; always on
    return parser


if __name__ == "__main__":
    sys.exit(main())
