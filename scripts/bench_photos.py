"""From a folder of JPEGs to training batches, beside Pillow's workers, DALI and Kornia.

python scripts/bench_photos.py --root FOLDER [--rows files decoded trivial train top_class] [--weights FILE]

DALI and Kornia take part if they are installed.
"""

import importlib.util
import itertools
import json
import logging
import subprocess
import sys
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import photo_pipelines as ways
import timm
import torch
import torch.nn.functional as F
from bench_loader import generated_jpeg
from harness import Benchmark, open_benchmark, parse_options, shared_options
from lightning import LightningModule, Trainer
from PIL import Image
from timing import DEVICE, ON_GPU, Measurement, peak_gib, synchronized_clock
from torch import Tensor
from torchvision.transforms import v2

from fulgurite import Augment, GPUAugmentation
from fulgurite.data import EncodedImages, ImageFileDataset
from fulgurite.recipes.data.loading.parallel import available_cores

Sets = dict[str, list[str]]  # the paths of the photos as given, and of their copies

DALI_PACKAGES = ("nvidia-dali-cuda120", "nvidia-dali-cuda130")
KORNIA_BATCHES = 12


def steady(batches: Iterable[object], warm_up: int, count: int, images: int, parts: int = 1) -> Measurement:
    """The mean over ``count`` batches after ``warm_up``. A batch of ``images`` comes in so many ``parts``."""
    batches, times = iter(batches), [synchronized_clock()]
    for number in (1, warm_up * parts, count * parts):
        for _ in itertools.islice(batches, number):
            pass
        times.append(synchronized_clock())
    first, _, timed = np.diff(times).tolist()
    return {"ms": 1000 * timed / count, "first_call_s": first, "images": images, "peak_gib": peak_gib()}


def is_installed(package: str) -> bool:
    try:
        found = importlib.util.find_spec(package) is not None
    except ModuleNotFoundError:
        found = False
    if not found:
        print(f"{package} is not installed, so its row is left out.", flush=True)
    return found


def with_dali(paths: list[str], options: Namespace) -> Measurement:
    job = {
        "paths": paths,
        "side": options.side,
        "batch_size": options.batch_size,
        "threads": options.peer_workers,
    }
    job |= {"jitter": ways.JITTER, "mean": ways.MEAN, "std": ways.STD}
    command = [sys.executable, Path(__file__).with_name("dali_photos.py")]
    done = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True, timeout=40)
    if not (rows := [line for line in done.stdout.splitlines() if line.startswith('{"ms"')]):
        raise RuntimeError(f"DALI ended with status {done.returncode}:\n{done.stderr[-2000:]}")
    return json.loads(rows[0])


def from_files(benchmark: Benchmark, sets: Sets, *, trivial: bool) -> None:
    options = benchmark.options
    size, side, peers = options.batch_size, options.side, options.peer_workers

    def pillow(paths: list[str]) -> Measurement:
        # Workers deliver in bursts, so these are whole rounds of small batches.
        batches = ways.pillow_from_files(paths, size // 4, peers, side, trivial)
        return steady(batches, max(1, peers // 2), max(1, peers), size, parts=4)

    def ours(paths: list[str]) -> Measurement:
        batches = ways.ours_from_files(paths, size, options.workers, side, trivial)
        return steady(batches, options.batches // 4, options.batches, size)

    for name, paths in sets.items():
        work = f"{'TrivialAugment, erasing, CutMix' if trivial else 'Crop, flip, jitter'}: {name}"
        benchmark.add_row(work, f"Pillow, {peers} workers", partial(pillow, paths))
        if not trivial and ON_GPU and is_installed("nvidia.dali"):
            benchmark.add_row(work, f"DALI, {peers} threads", partial(with_dali, paths, options))
        benchmark.add_row(work, f"Fulgurite, {options.workers} workers", partial(ours, paths))


def decoded(paths: list[str], count: int) -> list[Tensor]:
    files = itertools.islice(itertools.cycle(paths), count)
    return EncodedImages.of(Path(path).read_bytes() for path in files).decode()


def jitter_from_pixels(benchmark: Benchmark, sets: Sets) -> None:
    side, images = (
        benchmark.options.side,
        partial(decoded, next(iter(sets.values())), benchmark.options.batch_size),
    )
    contenders = {
        "torchvision v2, one by one": lambda: ways.torchvision_from_pixels(images(), side),
        "Fulgurite": lambda: ways.ours_from_pixels(images(), side, trivial=False),
    }
    benchmark.compare("Crop, flip, jitter: decoded images", contenders)


def trivial_augment(benchmark: Benchmark, sets: Sets) -> None:
    size, side = benchmark.options.batch_size, benchmark.options.side
    work, images = (
        "TrivialAugment, erasing, CutMix: decoded images",
        partial(decoded, next(iter(sets.values())), size),
    )

    def kornia(masks_on_gpu: bool) -> Measurement:
        batches = ways.kornia_from_pixels(images(), side, KORNIA_BATCHES, masks_on_gpu)
        return steady(batches, KORNIA_BATCHES - 1, KORNIA_BATCHES, size)

    if is_installed("kornia"):
        benchmark.add_row(work, "Kornia, from one size", partial(kornia, False))
        benchmark.add_row(work, "Kornia, CutMix's masks on the GPU", partial(kornia, True))
    benchmark.compare(work, {"Fulgurite": lambda: ways.ours_from_pixels(images(), side, trivial=True)})
    from_files(benchmark, sets, trivial=True)


class Classifier(LightningModule):
    """Notes the time before its first step, and after the steps whose numbers are in ``marks``."""

    def __init__(self, model: str, marks: tuple[int, ...]) -> None:
        super().__init__()
        self.model = timm.create_model(model).to(memory_format=torch.channels_last)
        self.marks, self.times = marks, [synchronized_clock()]

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def on_train_batch_end(self, outputs: object, batch: object, batch_idx: int) -> None:
        if batch_idx + 1 in self.marks:
            self.times.append(synchronized_clock())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def fit(options: Namespace, paths: list[str] | None) -> Measurement:
    size, side, steps = options.batch_size, options.side, options.steps
    if paths is None:
        images = torch.randn(size, side, side, 3, device=DEVICE).bfloat16().permute(0, 3, 1, 2)
        batch, callbacks = [images, torch.arange(size, device=DEVICE) % ways.CLASSES], []
        batches: Iterable = (batch for _ in itertools.count())
    else:
        batches = ways.loader(ways.our_files(paths), size, options.workers)
        callbacks = [GPUAugmentation(ways.our_augment(side, trivial=False))]
    warm_up = 2 * options.workers + 2  # past the prefetched batches
    module = Classifier(options.model, (1, warm_up, warm_up + steps))
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = Trainer(
        accelerator=DEVICE.type,
        devices=1,
        precision="bf16-mixed",
        max_steps=warm_up + steps,
        callbacks=callbacks,
        **quiet,
    )
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(module, batches)
    first, _, timed = np.diff(module.times).tolist()
    return {"ms": 1000 * timed / steps, "first_call_s": first, "images": size, "peak_gib": peak_gib()}


def training(benchmark: Benchmark, sets: Sets) -> None:
    options = benchmark.options
    work = f"Training {options.model} in bf16"
    benchmark.add_row(work, "A batch kept on the GPU", partial(fit, options, None))
    for name, paths in sets.items():
        benchmark.add_row(work, f"Fulgurite, {options.workers} workers, {name}", partial(fit, options, paths))


def pretrained(options: Namespace) -> torch.nn.Module:
    if options.toy and not options.weights:
        return timm.create_model(options.model)
    if options.weights and Path(options.weights).is_file():
        return timm.create_model(options.model, checkpoint_path=options.weights)
    return timm.create_model(options.weights or "resnet50.a1_in1k", pretrained=True)


def top_class(benchmark: Benchmark, sets: Sets) -> None:
    options, models = benchmark.options, []
    side, resized = options.side, options.side * 8 // 7

    def classify(batches: Iterable, prepare: Callable[[object], Tensor], found: list[Tensor]) -> Measurement:
        """The time includes starting the workers, and the model in float32."""
        models[:] = models or [pretrained(options).to(DEVICE).eval()]
        start = synchronized_clock()
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            found.append(torch.cat([models[0](prepare(images)).argmax(1) for images, _ in batches]))
        seconds = synchronized_clock() - start
        return {"ms": 1000 * seconds, "first_call_s": seconds, "images": len(found[-1])}

    def theirs(paths: list[str], found: list[Tensor]) -> Measurement:
        photos = ways.PillowPhotos(
            paths, v2.Compose([v2.Resize(resized), v2.CenterCrop(side), v2.PILToTensor()])
        )
        batches = ways.loader(photos, options.batch_size, options.workers * 2, endless=False)
        return classify(batches, lambda images: ways.normalize(images.to(DEVICE)), found)

    def ours(paths: list[str], found: list[Tensor]) -> Measurement:
        augment = Augment(size=side, fit="crop", crop_fraction=side / resized, mean=ways.MEAN, std=ways.STD)
        batches = ways.loader(ways.our_files(paths), options.batch_size, options.workers, endless=False)
        figures = classify(batches, augment.eval(), found)
        return figures | ({"agreement": (found[0] == found[1]).float().mean().item()} if found[1:] else {})

    for name, paths in sets.items():
        paths, found = paths[: options.photos], []
        work = f"Top class of {len(paths):,} photos: {name}"
        benchmark.add_row(work, "Pillow and torchvision", partial(theirs, paths, found))
        benchmark.add_row(work, "Fulgurite", partial(ours, paths, found))


ROWS = {
    "files": partial(from_files, trivial=False),
    "decoded": jitter_from_pixels,
    "trivial": trivial_augment,
    "train": training,
    "top_class": top_class,
}


def photo_sets(root: Path | None, scratch: Path, copies: bool) -> Sets:
    if root is None:
        (root := scratch / "generated").mkdir()
        for number in range(8):
            (root / f"{number}.jpg").write_bytes(generated_jpeg(np.random.default_rng(number)))
    sets = {"as given": ImageFileDataset(root).paths}

    def save_again(number: int, path: str) -> str:
        with Image.open(path) as image, (scratch / f"{number}.jpg").open("wb") as file:
            image.convert("RGB").save(file, "JPEG", quality=90)
        return file.name

    if copies:
        with ThreadPoolExecutor(available_cores()) as pool:
            sets["quality 90"] = list(pool.map(save_again, itertools.count(), sets["as given"]))
    sizes = {name: np.mean([Path(path).stat().st_size for path in paths]) for name, paths in sets.items()}
    return {f"{name}, {sizes[name] / 1e3:.0f} kB": paths for name, paths in sets.items()}


def main() -> None:
    parser = shared_options(__doc__.splitlines()[0])
    parser.add_argument("--root", type=Path, help="a folder of JPEGs, such as VOC2007's JPEGImages")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--as-given", action="store_true", help="leave out the copies at quality 90")
    parser.add_argument("--model", default="resnet50", help="timm's name of the architecture")
    parser.add_argument("--weights", help="a file of its weights, or a timm name; default: resnet50.a1_in1k")
    parser.add_argument("--side", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--peer-workers", type=int, default=16)
    parser.add_argument("--batches", type=int, default=200, help="how many of ours to time from files")
    parser.add_argument("--steps", type=int, default=30, help="how many training steps to time")
    parser.add_argument("--photos", type=int, default=2048, help="how many to compare the top class on")
    toy = {
        "side": 28,
        "batch_size": 4,
        "workers": 1,
        "peer_workers": 1,
        "batches": 4,
        "steps": 1,
        "photos": 8,
    }
    options = parse_options(parser, model="test_resnet", **toy)
    if options.root is None and not options.toy:
        parser.error("give --root, a folder of JPEGs.")
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    peers = ["torchvision", "pillow", "kornia", *DALI_PACKAGES]
    with open_benchmark(options, peers) as benchmark, tempfile.TemporaryDirectory() as scratch:
        sets = photo_sets(options.root, Path(scratch), copies=not options.as_given)
        for name in options.rows:
            ROWS[name](benchmark, sets)


if __name__ == "__main__":
    main()
