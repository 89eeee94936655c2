"""A whole face training step, with each gain on a row of its own: ``python scripts/bench_step.py``.

Every step copies a uint8 batch from the host, augments it, runs the backbone and an ArcFace head forward and
backward, clips the backbone's gradient and updates all weights. The peers run in a bare loop. Ours is the
face recipe inside Lightning, with its logging steps.
"""

import argparse
import io
import itertools
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from bench_augment import stock_augment
from bench_head import WIDTH, random_centers, stock_loss
from bench_loader import SIZE, write_generated_records
from harness import open_benchmark, parse_options, shared_options
from lightning import Callback
from PIL import Image
from timing import DEVICE, ON_GPU, Measurement, peak_gib, synchronized_clock
from torch import Tensor

from fulgurite.models import IResNet
from fulgurite.ops.resnet.conv import why_not_fp8
from fulgurite.recipes.commands.runner import assemble_parts
from fulgurite.recipes.config import planning
from fulgurite.recipes.config.overrides import quote
from fulgurite.recipes.data.sources.layouts import find_images
from fulgurite.recipes.data.sources.recordio import write_records
from fulgurite.recipes.system.console import console
from fulgurite.recipes.training.callbacks.divergence import DivergenceGuard
from fulgurite.recipes.training.callbacks.train_metrics import TrainMetrics
from fulgurite.recipes.training.compilation import compile_for_training
from fulgurite.recipes.training.trainer import build_trainer


@dataclass(eq=False)
class Stopwatch(Callback):
    """It waits for the device only at the start, after the first step, the warm-up and the timed steps."""

    warmup: int
    timed: int
    steps: int = 0
    marks: dict[int, float] = field(default_factory=dict)

    def start(self) -> None:
        self.marks[0] = synchronized_clock()

    def tick(self) -> None:
        self.steps += 1
        if self.steps in (1, self.warmup, self.warmup + self.timed):
            self.marks[self.steps] = synchronized_clock()

    def on_train_start(self, trainer: Any, _: object) -> None:
        """A logging step does more, whose first time belongs in the warm-up."""
        self._usual_interval, trainer.log_every_n_steps = trainer.log_every_n_steps, max(1, self.warmup)
        self.start()

    def on_train_batch_end(self, trainer: Any, *_: object) -> None:
        self.tick()
        if self.steps >= self.warmup:
            trainer.log_every_n_steps = self._usual_interval

    def measurement(self) -> Measurement:
        seconds = self.marks[self.warmup + self.timed] - self.marks[self.warmup]
        return {"ms": 1000 * seconds / self.timed, "first_call_s": self.marks[1] - self.marks[0]}


def host_batch(images: int, classes: int) -> tuple[Tensor, Tensor]:
    """As the loader gives it."""
    pixels = torch.randint(256, (images, *SIZE, 3), dtype=torch.uint8, pin_memory=ON_GPU)
    return pixels.permute(0, 3, 1, 2), torch.randint(classes, (images,), pin_memory=ON_GPU)


def stock(
    options: argparse.Namespace, batch_size: int, watch: Stopwatch, *, tuned: bool, compiled: str = ""
) -> None:
    """Stock torch: float16 in NCHW or, ``tuned``, bfloat16 in channels-last with fused SGD."""
    layout = torch.channels_last if tuned else torch.contiguous_format
    half = torch.bfloat16 if tuned else torch.float16
    dtype = half if ON_GPU else torch.float32  # most CPUs only emulate half precision
    backbone = IResNet(options.depth).to(DEVICE, memory_format=layout)
    backbone.fused = False
    centers = random_centers(options.classes, WIDTH)
    optimizer = torch.optim.SGD(
        [*backbone.parameters(), centers], lr=0.01, momentum=0.9, weight_decay=5e-4, fused=tuned or None
    )
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=256, enabled=not tuned)

    def augment(images: Tensor) -> Tensor:
        return stock_augment(images, elastic=False).to(dtype, memory_format=layout)

    loss = stock_loss
    if compiled:
        augment, loss = (torch.compile(function, dynamic=False) for function in (augment, loss))
        compile_for_training(backbone) if compiled == "blocks" else backbone.compile(dynamic=False)
    batch = host_batch(batch_size, options.classes)
    watch.start()
    for _ in range(watch.warmup + watch.timed):
        images, labels = (part.to(DEVICE, non_blocking=True) for part in batch)
        images = augment(images)
        with torch.autocast(DEVICE.type, half, enabled=ON_GPU):
            value = loss(backbone(images), centers, labels)
        scaler.scale(value).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(backbone.parameters(), 5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        watch.tick()


def ours(
    options: argparse.Namespace, batch_size: int, watch: Stopwatch, *, keys: str = "", streamed: bool = False
) -> None:
    """What ``fulgurite train`` puts together, without validation and files. ``keys`` are more overrides."""
    steps = watch.warmup + watch.timed + 1  # a run's last step always logs, so it is not timed
    overrides = f"""recipe=face backbone=iresnet{options.depth} margin=arcface augment=moderate compile=false
        data.batch_size={batch_size} data.holdout=0 data.bins=[] data.cache_gib=0 trainer.max_steps={steps}
        trainer.limit_val_batches=0 trainer.num_sanity_val_steps=0 {keys}""".split()
    plan = planning.plan("train", [*overrides, f"data.root={quote(str(options.records / 'identities'))}"])
    with console():
        trainer = build_trainer(plan.config["trainer"])
        parts = assemble_parts(plan, trainer)
        assert len(parts.class_names) == options.classes
        if streamed:
            parts.data.train_set = parts.data.load(find_images(options.records / "photos"))
        else:
            parts.data.train_dataloader = lambda: Repeated(host_batch(batch_size, options.classes), steps)
        watchers = [DivergenceGuard(), TrainMetrics(), watch]
        trainer.callbacks += [*parts.callbacks, *watchers]
        trainer.fit(parts.task, datamodule=parts.data)


@dataclass
class Repeated:
    batch: tuple[Tensor, Tensor]
    times: int

    def __len__(self) -> int:
        return self.times

    def __iter__(self) -> itertools.repeat:
        return itertools.repeat(self.batch, self.times)


Train = Callable[[argparse.Namespace, int, Stopwatch], None]
FP8 = "backbone.precision=fp8"

CONTENDERS: dict[str, Train] = {
    "Stock, float16, NCHW, eager": partial(stock, tuned=False),
    "Stock, bfloat16, channels-last, eager": partial(stock, tuned=True),
    "Stock, compiled by block": partial(stock, tuned=True, compiled="blocks"),
    "Stock, compiled whole": partial(stock, tuned=True, compiled="whole"),
    "Fulgurite, fuse=false compile=true": partial(ours, keys="fuse=false compile=true"),
    "Fulgurite": ours,
    "Fulgurite, from RecordIO": partial(ours, streamed=True),
    "Fulgurite, fp8": partial(ours, keys=FP8),
    "Fulgurite, fp8, from RecordIO": partial(ours, keys=FP8, streamed=True),
}
SMALL_BATCH_CONTENDERS: dict[str, Train] = {
    "Stock, compiled by block": partial(stock, tuned=True, compiled="blocks"),
    "Fulgurite, cuda_graphs=false": partial(ours, keys="cuda_graphs=false"),
    "Fulgurite, cuda_graphs=true": partial(ours, keys="cuda_graphs=true"),
    "Fulgurite, fp8": partial(ours, keys=FP8),
}
ONLY_WITH_ALL = ("Stock, compiled whole", "Fulgurite, fuse=false compile=true")


def write_training_sets(options: argparse.Namespace) -> None:
    """Write one set that sizes the head and one to stream. A real JPEG for each identity would take GBs.

    The second has twice the images that are used, so that the workers decode ahead until the last step.
    """
    blank = io.BytesIO()
    Image.new("L", SIZE).save(blank, "JPEG", optimize=True)
    identities = zip(range(options.classes), itertools.repeat(blank.getvalue()))
    write_records(options.records / "identities", identities, SIZE)
    images = 2 * (options.warmup + options.steps) * options.batch
    write_generated_records(options.records / "photos", images, min(options.classes, max(2, images // 50)))


def measure(train: Train, options: argparse.Namespace, batch_size: int) -> Measurement:
    watch = Stopwatch(options.warmup, options.steps)
    train(options, batch_size, watch)
    return {**watch.measurement(), "peak_gib": peak_gib(), "images": batch_size}


def main() -> None:
    parser = shared_options(__doc__)
    sizes = {"depth": 50, "classes": 360_232, "batch": 512, "small-batch": 128, "warmup": 10, "steps": 40}
    for name, value in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=value, help=f"default: {value}")
    parser.add_argument("--all", action="store_true", help=f"add the rows {' and '.join(ONLY_WITH_ALL)}")
    options = parse_options(parser, depth=18, classes=20, batch=3, small_batch=2, warmup=1, steps=1)
    if options.batch == options.small_batch:
        cases = {options.batch: CONTENDERS | SMALL_BATCH_CONTENDERS}
    else:
        cases = {options.batch: CONTENDERS, options.small_batch: SMALL_BATCH_CONTENDERS}
    torch.backends.cudnn.benchmark = True
    if reason := why_not_fp8(DEVICE, torch.bfloat16):
        print(f"The rows in fp8 are left out: {reason}.", file=sys.stderr)
        options.skip += ["fp8"]

    with (
        open_benchmark(options, ["lightning"], needs_gpu=False) as benchmark,
        tempfile.TemporaryDirectory() as folder,
    ):
        options.records = Path(folder)
        os.environ["XDG_CACHE_HOME"] = folder  # the records' index would stay in the user's cache
        write_training_sets(options)
        for batch_size, contenders in cases.items():
            work = f"IResNet-{options.depth}, {options.classes:,} classes, batch {batch_size}"
            for name, train in contenders.items():
                if options.all or name not in ONLY_WITH_ALL:
                    benchmark.add_row(work, name, partial(measure, train, options, batch_size))


if __name__ == "__main__":
    main()
