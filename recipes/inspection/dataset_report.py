"""``fulgurite check``: what it finds in any recipe's data, and how that is printed and saved."""

import itertools
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fulgurite.data.images.decode import decode_upright

from ..config.planning import Plan
from ..data.loading.parallel import count_workers, find_unreadable, map_images
from ..data.sources.files import ImageFiles
from ..data.sources.recordio import RecordImages
from ..data.sources.tag_list import tags_of
from ..errors import UserError
from ..system.console import console
from ..system.output_folder import atomic_write, new_folder, writable

DATASET = "dataset.json"
VERSION = 1
_MAX_CLASSES, _MAX_PROBLEMS = 40, 30  # printed
_MAX_LISTED = 100_000  # unreadable images of one set


class DatasetReport:
    """The images, classes and problems that ``check`` has found so far.

    Attributes:
        images: How many can be read.
        unreadable: How many cannot.
        classes: The number of those that each class has.
        problems: A line each. One that is found twice is listed once.
        fatal: Those of them that leave nothing to learn or to measure. With any, the check fails.
        notes: Further lines to print.
        metrics: Further entries of ``dataset.json``.
        files: Further files to write beside it, by name.
    """

    def __init__(self, workers: int) -> None:
        self.images = self.unreadable = 0
        self.classes: Counter[str] = Counter()
        self.problems: list[str] = []
        self.fatal: list[str] = []
        self.notes: list[str] = []
        self.metrics: dict[str, float] = {}
        self.files: dict[str, bytes] = {}
        self.workers = workers
        self._readable: dict[str, bool] = {}
        self._keys: dict[Path, tuple[np.ndarray, np.ndarray]] = {}  # of a .rec: the seen, the unreadable

    def read(self, images: Iterable[tuple[str, Iterable[str]]]) -> None:
        """Decode and count images, given as paths with their classes. One seen before is passed over."""
        new = {path: names for path, names in images if path not in self._readable}
        errors = map_images(_try_decoding, list(new), self.workers, "Decoding")
        for (path, names), error in zip(new.items(), errors, strict=True):
            self._readable[path] = error is None
            if error is None:
                self.count(names)
            else:
                self.unreadable += 1
                self.problems.append(_unreadable(path, str(error)))

    def read_files(self, files: ImageFiles) -> np.ndarray:
        """Decode and count those of ``files`` not seen before, and give the mask ``[N]`` of the readable."""
        readable = self._readable_among(files)
        if len(files) and not readable.any():
            self.add_fatal(f"None of {len(files):,} images in {files.folder} can be read. Replace them.")
        return readable

    def _readable_among(self, files: ImageFiles) -> np.ndarray:
        if isinstance(files, RecordImages):  # too many for a string each
            seen, failed = self._keys.get(files.rec, (files.keys[:0], files.keys[:0]))
            new = ~np.isin(files.keys, seen)
            failed = np.append(failed, files.keys[new][~self._read_new(files, new)])
            self._keys[files.rec] = np.append(seen, files.keys[new]), failed
            return ~np.isin(files.keys, failed)
        paths = list(map(files.path, range(len(files))))
        new = np.array([path not in self._readable for path in paths], bool)
        readable = self._read_new(files, new).tolist()
        self._readable.update(zip(itertools.compress(paths, new), readable, strict=True))
        return np.array(list(map(self.is_readable, paths)), bool)

    def _read_new(self, files: ImageFiles, new: np.ndarray) -> np.ndarray:
        """Which of the images in the mask ``new`` can be read."""
        readable, failures = np.ones(np.count_nonzero(new), bool), 0
        if not len(readable):
            return readable
        files = files if new.all() else files.select(new)
        for failures, (index, reason) in enumerate(find_unreadable(files, self.workers), start=1):
            readable[index] = False
            if failures <= _MAX_LISTED:
                self.problems.append(_unreadable(files.path(index), reason))
        if failures > _MAX_LISTED:
            self.problems.append(f"{failures - _MAX_LISTED:,} more images in {files.folder} cannot be read.")
        labels, sizes = np.unique(files.labels[readable], return_counts=True)
        for label, size in zip(labels, sizes.tolist(), strict=True):
            self.classes.update(dict.fromkeys(tags_of(files.class_names[label]), size))
        self.images, self.unreadable = self.images + len(readable) - failures, self.unreadable + failures
        return readable

    def count(self, class_names: Iterable[str]) -> None:
        """Add a readable image."""
        self.images += 1
        self.classes.update(class_names)

    def is_readable(self, path: str) -> bool:
        return self._readable[path]

    def add_error(self, error: UserError) -> None:
        """List what would stop a run."""
        self.problems.append(" ".join(str(error).splitlines()))

    def add_fatal(self, problem: str) -> None:
        """List what makes the set useless."""
        self.problems.append(problem)
        self.fatal.append(problem)


@contextmanager
def reporting(plan: Plan, files: Sequence[str] = ()) -> Iterator[DatasetReport]:
    """Give a report to fill, and then save and print it. Warnings logged meanwhile become its problems.

    ``files`` names those that the report may get.

    Raises:
        UserError: No image can be read or, once the findings are saved, one of them is fatal.
    """
    report = DatasetReport(count_workers(plan.config["data"]["num_workers"]))
    asked = plan.config["output_dir"]
    for name in (DATASET, *files) if asked else ():
        if Path(asked, name).exists() and name not in _written_before(Path(asked)):
            raise UserError(f"check would overwrite {Path(asked, name)}. Choose another output_dir.")
    said: set[str] = set()

    def is_printed(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if record.levelno >= logging.WARNING:
            report.problems.append(message)
        elif message not in said:
            said.add(message)
            return True
        return False

    with console():
        logging.getLogger("fulgurite").handlers[-1].addFilter(is_printed)  # the console's own
        yield report
    problems = list(dict.fromkeys(report.problems))
    if not report.images:
        first = problems[0] if problems else "Set it to the images' folder."
        raise UserError(f"data.root={plan.config['data']['root']} gives no readable image.\n{first}")

    record = {"images": report.images, "classes": len(report.classes), "problems": problems}
    path = Path(asked or new_folder(f"{plan.config['recipe']}-check"), DATASET)
    if further := sorted({*report.files, *_written_before(path.parent)} - {DATASET}):
        record["files"] = further
    text = json.dumps({"version": VERSION, **record, **report.metrics}, indent=2)
    for name, content in {DATASET: f"{text}\n".encode(), **report.files}.items():
        with writable(path.parent), atomic_write(path.with_name(name)) as file:
            file.write(content)
    print(f"{report.images:,} readable images of {len(report.classes):,} classes")
    print(*_class_lines(report.classes), *report.notes, *_problem_lines(problems), sep="\n")
    print(f"Results in {path}")
    if report.fatal:
        raise UserError(f"This data cannot be used.\n{report.fatal[0]}")


def _try_decoding(path: str) -> None:
    decode_upright(path)


def _unreadable(path: str, reason: str) -> str:
    return f"{path} cannot be read: {reason}. Replace or remove it."


def _written_before(folder: Path) -> list[str]:
    """The files that ``check`` wrote there. A data set's annotations may well be a ``dataset.json`` too."""
    try:
        record = json.loads((folder / DATASET).read_bytes())
    except (OSError, ValueError):
        return []
    match record:
        case {"version": int(), "images": int(), "classes": int(), "problems": list()}:
            listed = record["files"] if isinstance(record.get("files"), list) else []
            return [DATASET, *(entry.name for entry in folder.iterdir() if entry.name in listed)]
    return []


def _class_lines(classes: Counter[str]) -> list[str]:
    """Of many classes, the largest and the smallest."""
    lines = [f"{count:>11,}  {_printable(name)}" for name, count in classes.most_common()]
    if len(lines) > _MAX_CLASSES:
        half = _MAX_CLASSES // 2
        lines[half:-half] = [f"{'…':>11}  {len(lines) - _MAX_CLASSES:,} more classes"]
    return lines


def _problem_lines(problems: list[str]) -> list[str]:
    lines = [f"  {_printable(problem)}" for problem in problems[:_MAX_PROBLEMS]]
    if rest := len(problems) - len(lines):
        lines.append(f"  and {rest:,} more, in {DATASET}")
    return [f"Problems: {len(problems):,}" if problems else "No problems found.", *lines]


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
