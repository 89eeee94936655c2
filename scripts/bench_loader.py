"""Images a second from a RecordIO file of JPEGs, beside a DataLoader that treats them one by one.

python scripts/bench_loader.py [--root FOLDER] [--workers 16] [--batch-size 512] [--batches 150]
"""

import io
import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import open_benchmark, parse_options, shared_options
from PIL import Image
from timing import Measurement
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from fulgurite.recipes.data.loading.module import ImageData
from fulgurite.recipes.data.loading.parallel import available_cores
from fulgurite.recipes.data.sources.files import ImageFiles
from fulgurite.recipes.data.sources.layouts import find_images, find_splits
from fulgurite.recipes.data.sources.recordio import write_records

SIZE = (112, 112)
_DISTINCT_IMAGES = 512


def generated_jpeg(rng: np.random.Generator) -> bytes:
    """Blotches and grain. At quality 95 they take 6 to 7 kB, as a face of MS1MV3 or Glint360K does."""
    blotches = Image.fromarray(rng.integers(40, 216, (9, 9, 3), np.uint8)).resize(
        SIZE, Image.Resampling.BICUBIC
    )
    pixels = np.asarray(blotches) + rng.normal(0, 5, (*SIZE, 1))
    stream = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(stream, "JPEG", quality=95)
    return stream.getvalue()


def write_generated_records(folder: Path, images: int, classes: int) -> None:
    """Write ``train.rec``, ``train.idx`` and ``property``. ``images`` is at least ``classes``."""
    rng = np.random.default_rng(0)
    jpegs = [generated_jpeg(rng) for _ in range(_DISTINCT_IMAGES)]
    write_records(Path(folder), ((i * classes // images, jpegs[i % len(jpegs)]) for i in range(images)), SIZE)


class OneByOne(Dataset):
    """Reads, decodes, mirrors and normalises each image in the worker, as arcface_torch does."""

    def __init__(self, files: ImageFiles) -> None:
        self.files = files
        self.transform = transforms.Compose(
            [
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize([0.5] * 3, [0.5] * 3),
            ]
        )

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = Image.open(io.BytesIO(self.files.encoded(index))).convert("RGB")
        image = image if image.size == SIZE else image.resize(SIZE, Image.Resampling.BILINEAR)
        return self.transform(image), int(self.files.labels[index])


def plain_loader(files: ImageFiles, batch_size: int, workers: int) -> DataLoader:
    return DataLoader(
        OneByOne(files),
        batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=torch.cuda.is_available(),
    )


def our_loader(files: ImageFiles, batch_size: int, workers: int) -> Iterable:
    data = ImageData(image_size=SIZE, batch_size=batch_size, num_workers=workers, cache_gib=0)
    data.tally.total = len(files)
    data.train_set = data.load(files)
    return data.train_dataloader()


def workers_cpu_seconds() -> float:
    """User and system time of the live child processes, as Linux counts it."""
    stats = (Path(f"/proc/{child.pid}/stat").read_text() for child in multiprocessing.active_children())
    ticks = (field for stat in stats for field in stat.rpartition(")")[2].split()[11:13])
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def measure(build: Callable[[], Iterable], batches: int, warm_up: int) -> Measurement:
    """The mean over ``batches``. The first call is the wait for the first batch, as the workers start."""
    endless = itertools.chain.from_iterable(itertools.repeat(build()))
    started = time.perf_counter()
    next(endless)
    first = time.perf_counter() - started
    for _ in itertools.islice(endless, warm_up):
        pass
    clocks = (time.perf_counter, time.process_time, workers_cpu_seconds)
    before = [clock() for clock in clocks]
    images = sum(len(labels) for _, labels in itertools.islice(endless, batches))
    wall, own, workers = (1000 * (clock() - start) for clock, start in zip(clocks, before, strict=True))
    return {
        "ms": wall / batches,
        "first_call_s": first,
        "images": images // batches,
        "main_cpu_ms": own / images,
        "worker_cpu_ms": workers / images,
    }


def main() -> None:
    parser = shared_options(__doc__.splitlines()[0])
    parser.add_argument("--root", type=Path, help="RecordIO or class folders; by default, generated JPEGs")
    parser.add_argument("--images", type=int, default=120_000, help="how many to generate")
    parser.add_argument("--workers", type=int, default=min(16, available_cores()))
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--batches", type=int, default=150, help="how many to time")
    options = parse_options(parser, images=100, workers=1, batch_size=8, batches=4)
    with (
        open_benchmark(options, ["torchvision", "pillow"], needs_gpu=False) as benchmark,
        tempfile.TemporaryDirectory() as scratch,
    ):
        if options.root is None:
            write_generated_records(Path(scratch), options.images, max(2, options.images // 50))
        root = options.root or Path(scratch)
        files = find_images(find_splits(root)[0] or root)
        size = np.mean([len(files.encoded(i)) for i in range(0, len(files), len(files) // 1000 + 1)])
        work = f"{options.batch_size} images of {size / 1e3:.1f} kB, {options.workers} workers"
        for name, loader in (("One by one, float32", plain_loader), ("Fulgurite, uint8", our_loader)):
            build = partial(loader, files, options.batch_size, options.workers)
            benchmark.add_row(work, name, partial(measure, build, options.batches, 3 * options.workers))


if __name__ == "__main__":
    main()
