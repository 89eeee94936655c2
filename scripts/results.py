"""What a benchmark measured, and the JSON file that keeps it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

FORMAT = 1
BENCHMARKS = ("augment", "head", "small_ops", "wsddn", "loader", "step")  # each is a bench_NAME.py


@dataclass(frozen=True)
class Row:
    """One contender's measurements on one piece of work. What does not apply is None.

    Attributes:
        ms: Of one call, step or batch.
        peak_gib: Of the GPU's memory.
        first_call_s: Wall seconds of the first call, in which kernels are compiled.
        images: In one call, where images a second are of interest.
        main_cpu_ms: A loader's CPU time for one image, in the process that trains.
        worker_cpu_ms: The same in its workers.
        agreement: The share of images that get the same top class as from the first contender.
        error: Why there are no measurements.
    """

    work: str
    contender: str
    ms: float | None = None
    peak_gib: float | None = None
    first_call_s: float | None = None
    images: int | None = None
    main_cpu_ms: float | None = None
    worker_cpu_ms: float | None = None
    agreement: float | None = None
    error: str | None = None

    @property
    def is_ours(self) -> bool:
        return self.contender.startswith("Fulgurite")


@dataclass
class Results:
    """One run of one benchmark. ``finished`` stays false if its process ended early."""

    device: str
    cores: int
    versions: dict[str, str]
    toy: bool = False
    finished: bool = False
    rows: list[Row] = field(default_factory=list)

    def by_work(self) -> dict[str, list[Row]]:
        works: dict[str, list[Row]] = {}
        for row in self.rows:
            works.setdefault(row.work, []).append(row)
        return works

    def save(self, path: Path) -> None:
        """Replace the file in one move, so that a killed process leaves the rows that it had."""
        rows = [
            {
                key: float(f"{value:.5g}") if isinstance(value, float) else value
                for key, value in asdict(row).items()
                if value is not None
            }
            for row in self.rows
        ]
        text = json.dumps({"format": FORMAT, **asdict(self), "rows": rows}, indent=1, ensure_ascii=False)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft")
        draft.write_text(f"{text}\n", encoding="utf-8")
        draft.replace(path)


def load(path: Path) -> Results:
    """Raises ``ValueError`` for a file that ``Results.save`` did not write."""
    try:
        saved = json.loads(path.read_text(encoding="utf-8"))
        if (found := saved.pop("format")) != FORMAT:
            raise ValueError(f"it has format {found}, and these scripts read format {FORMAT}")
        return Results(**{**saved, "rows": [Row(**row) for row in saved["rows"]]})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"Cannot read {path}: {error}. Run its benchmark again.") from error


def load_all(folder: Path) -> dict[str, Results]:
    """The results of each benchmark that has a file in ``folder``."""
    return {name: load(path) for name in BENCHMARKS if (path := folder / f"{name}.json").exists()}


def three_digits(value: float) -> str:
    """Three significant digits, but never an exponent and never a rounded whole part."""
    exponent = int(f"{value:.2e}".partition("e")[2])
    return f"{value:,.{max(0, 2 - exponent)}f}"
