"""The gallery's file: an uncompressed zip of JSON and ``.npy`` files, which ``numpy.load`` opens too."""

import json
import math
import mmap
import os
import stat
import struct
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from ...config.composition import values_of
from ...config.keys import key_of
from ...data.lfs import refuse_lfs_pointer
from ...errors import UserError
from ...system.lock import holding
from ...system.output_folder import atomic_write
from .index import NOBODY, Index, Rows
from .names import checked_name
from .record import ModelRecord, is_remembered
from .threshold import Tail

if TYPE_CHECKING:
    from ...data.faces.kinds import Kind

VERSION = 1
_EMBEDDINGS, _PEOPLE, _DIGESTS = "embeddings.npy", "people.npy", "digests.npy"
_NAMES, _HEADER = "names.json", "gallery.json"
_MAX_IN_MEMORY = 2**26  # bytes of embeddings; more stay in the file

Stamp = tuple[int, int, int] | None


@dataclass
class Header:
    """All but the faces.

    Attributes:
        kind: What the first enrolled images were taken as. None before them.
        tail: None until it is fitted to the people as they are.
    """

    model: ModelRecord
    kind: "Kind | None" = None
    tail: Tail | None = None


def stamp(path: Path) -> Stamp:
    """Differs once the file is replaced. None if there is none."""
    with suppress(OSError):
        found = path.stat()
        return found.st_ino, found.st_size, found.st_mtime_ns
    return None


def recall(overrides: Sequence[str]) -> list[str]:
    """For a command that embeds an ``input``, the overrides that open the model of its ``gallery``."""
    typed = values_of([each for each in overrides if key_of(each) in ("gallery", "input")], ["gallery"])
    if not typed.get("input") or not typed.get("gallery") or not stamp(path := Path(typed["gallery"])):
        return []
    with _opened(path) as (_, archive):
        return model_overrides(_read_header(archive, path).model, overrides, path)


def model_overrides(model: ModelRecord, typed: Sequence[str], path: Path | None) -> list[str]:
    if model.is_missing and "checkpoint" not in map(key_of, typed):
        raise UserError(
            f"The model of {path or 'the gallery'} is no longer at {model.checkpoint}.\n"
            "Say where it is now, with checkpoint=PATH."
        )
    return model.recall(typed)


def read_gallery(path: Path) -> tuple[Header, Index]:
    """Check the whole file against its checksums, and run nothing that it names."""
    with _opened(path) as (file, archive):
        header, names = _read_header(archive, path), json.loads(archive.read(_NAMES))
        people, digests = _read_column(archive, _PEOPLE, "<i4"), _read_column(archive, _DIGESTS, "<i8")
        embeddings, size = _read_embeddings(file, archive)
        if not (
            isinstance(names, list)
            and all(isinstance(name, str) for name in names)
            and np.array_equal(np.unique(people), np.arange(len(names)))
            and len(people) == len(digests) == len(embeddings)
        ):
            raise ValueError
        index, names = Index(size), list(map(checked_name, names))
        index.add([names[person] for person in people.tolist()], embeddings, digests)
        return header, index


def write_gallery(path: Path, header: Header, index: Index, replaces: Stamp) -> Stamp:
    """Replace the file at once, unless it is no longer the one with the stamp ``replaces``."""
    path, kept = path.resolve(), index.people != NOBODY
    changed = f"Another process has changed {path} meanwhile, so this one has not.\nTry again."
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with holding(path.with_name(f".{path.name}.lock"), changed):
            if stamp(path) != replaces:
                raise UserError(changed)
            if replaces and not path.stat().st_mode & 0o222:  # renaming would not ask
                raise UserError(f"{path} is read-only, so it is left as it is.")
            with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
                if replaces:
                    os.chmod(file.name, stat.S_IMODE(path.stat().st_mode))  # noqa: PTH101
                with archive.open(_EMBEDDINGS, "w", force_zip64=True) as member:  # its rows start aligned
                    _write_npy_header(member, "<f4", (len(index), index.embedding_size))
                    for _, embeddings in index.chunks():
                        member.write(embeddings.tobytes())
                for name, column in ((_PEOPLE, index.people[kept]), (_DIGESTS, index.digests[kept])):
                    with archive.open(name, "w", force_zip64=True) as member:
                        np.save(member, column)
                about = {"version": VERSION, "saved_in": str(path.parent), **asdict(header)}
                archive.writestr(_NAMES, json.dumps(list(index.names)))
                archive.writestr(_HEADER, json.dumps(about, indent=2))
            return stamp(path)
    except OSError as error:
        raise UserError(f"Cannot write the gallery {path}: {error.strerror}. It is as it was.") from error


@contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[bytes], zipfile.ZipFile]]:
    """Whatever goes wrong within the block is taken for damage."""
    if path.is_dir():
        raise UserError(f"{path} is a folder, and a gallery is one file. Name one, such as people.gallery.")
    if not stamp(path):
        raise UserError(
            f"There is no gallery file at {path}.\n"
            "Make one with: fulgurite enroll checkpoint=MODEL input=people gallery=FILE"
        )
    refuse_lfs_pointer(path)
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                raise ValueError
            yield file, archive
    except (UserError, MemoryError):
        raise
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # damage surfaces as any of a dozen types
        raise UserError(
            f"{path} is damaged, or is not a gallery. It is left as it is.\n"
            "Restore it from a copy, or enrol the people again into a new file."
        ) from error


def _read_header(archive: zipfile.ZipFile, path: Path) -> Header:
    match json.loads(archive.read(_HEADER)):
        case {"version": int(version)} if version > VERSION:
            raise UserError(f"{path} has version {version}; this release reads {VERSION}. Upgrade fulgurite.")
        case {
            "saved_in": str(folder),
            "model": {
                "checkpoint": str(checkpoint),
                "overrides": list(overrides),
                "fingerprint": str(fingerprint),
                "threshold": (None | float() | int()) as threshold,
            },
            "kind": (None | "photos" | "crops" | "other") as kind,
            "tail": (None | [float(), float(), float()]) as tail,
        } if all(map(is_remembered, overrides)) and "${" not in checkpoint:
            model = ModelRecord(checkpoint, overrides, fingerprint, threshold)
            if model.is_missing:  # the two may have moved together
                beside = (path.resolve().parent / os.path.relpath(checkpoint, folder)).resolve()
                model = replace(model, checkpoint=str(beside)) if beside.exists() else model
            return Header(model, kind, Tail(*tail) if tail else None)
    raise ValueError


def _write_npy_header(member: IO[bytes], dtype: str, shape: tuple[int, ...]) -> None:
    np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})


def _read_npy_header(member: IO[bytes], dtype: str) -> tuple[int, ...]:
    np.lib.format.read_magic(member)
    shape, is_transposed, found = np.lib.format.read_array_header_1_0(member)
    if is_transposed or found != dtype:
        raise ValueError
    return shape


def _read_column(archive: zipfile.ZipFile, name: str, dtype: str) -> np.ndarray:
    with archive.open(name) as member:
        (length,) = _read_npy_header(member, dtype)
        return np.frombuffer(member.read(), dtype).reshape(length)


def _read_embeddings(file: IO[bytes], archive: zipfile.ZipFile) -> tuple[Rows, int]:
    """The rows, and their length."""
    with archive.open(_EMBEDDINGS) as member:
        count, size = _read_npy_header(member, "<f4")
        start, entry = member.tell(), archive.getinfo(_EMBEDDINGS)
        if entry.file_size != start + 4 * count * size:
            raise ValueError
        if entry.file_size <= _MAX_IN_MEMORY:
            return np.frombuffer(member.read(), "<f4").reshape(count, size), size
        while member.read(2**22):  # zipfile compares the checksum at the end
            pass
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    start += entry.header_offset + 30 + sum(struct.unpack_from("<HH", mapping, entry.header_offset + 26))
    return _MappedRows(mapping, start, (count, size)), size


class _MappedRows:
    """Rows that stay in the file. Saving renames, which leaves a mapping whole."""

    def __init__(self, mapping: mmap.mmap, start: int, shape: tuple[int, int]) -> None:
        self._mapping = mapping
        self._rows = np.frombuffer(mapping, "<f4", math.prod(shape), start).reshape(shape)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Any) -> np.ndarray:
        copy = self._rows[rows].copy()
        if hasattr(mmap, "MADV_DONTNEED"):  # or every page that was read would count as this process's
            self._mapping.madvise(mmap.MADV_DONTNEED)
        return copy
