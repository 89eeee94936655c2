"""The checkpoint file: Lightning's dictionary, plus a ``"fulgurite"`` entry that says what was trained."""

import json
import os
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from lightning.pytorch.plugins.io import CheckpointIO

from fulgurite._compat.torch import state_dict_metadata

from .. import registry
from ..data.lfs import refuse_lfs_pointer
from ..data.splits.trained_on import TrainedOn
from ..errors import UserError
from ..system.out_of_memory import is_out_of_memory
from ..system.output_folder import BEST, CHECKPOINTS, CONFIG, LAST, START, atomic_write
from .bare_weights import BARE_NAMES, bare_weights, recognise
from .families import published
from .preprocess import Preprocess
from .stand_ins import load_with_stand_ins
from .thresholds import validated_threshold

FORMAT = 2  # format 1 has the same layout, and lacks some settings
_NEEDED_TO_RESUME = ("global_step", "loops", "optimizer_states", "batches_per_epoch")
_START_VERSION = 1
_OTHER_MODELS = {".onnx": "an ONNX", ".params": "an MXNet", ".caffemodel": "a Caffe", ".h5": "a Keras"}


@dataclass(frozen=True)
class Checkpoint:
    """What the commands need from a checkpoint. ``choices`` and ``values`` are as in ``Plan.saved``.

    A bare one is a backbone's state dict, such as arcface_torch's ``backbone.pt``. It has no classes, and
    of the settings only what its keys and shapes tell, or ``export`` noted in it.

    Attributes:
        about: The ``"fulgurite"`` entry.
        step: The optimizer steps taken. None if the file lacks what resuming needs.
        trained_on: None if the file does not record it.
        preprocess: Of another family's model. None where the settings say it.
        network: An ONNX file's, which takes the backbone's place.
        stored_threshold: The cosine above which two faces are one person, if the model states one.
        name: What the user called a model that is downloaded.
    """

    path: Path
    recipe: str
    class_names: list[str]
    choices: dict[str, str]
    values: dict[str, Any]
    weights: dict[str, torch.Tensor]
    is_bare: bool = False
    about: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    trained_on: TrainedOn | None = None
    preprocess: Preprocess | None = None
    network: torch.nn.Module | None = None
    stored_threshold: float | None = None
    name: str | None = None

    @property
    def own_folder(self) -> Path | None:
        """The folder that resuming may write to. None for a copy, even in some other ``checkpoints/``."""
        config = self.beside(CONFIG)
        if config is None or self.path.name not in (LAST, BEST):
            return None
        settings = config.read_bytes().splitlines()
        return config.parent if f"recipe: {self.recipe}".encode() in settings else None

    def beside(self, name: str) -> Path | None:
        """A file that the run left in its folder, if both are there."""
        file = self.path.parent.parent / name
        return file if self.path.parent.name == CHECKPOINTS and file.exists() else None

    def with_reversed_colors(self) -> Self:
        """A BGR model as the RGB one that it equals, so that nothing else need know of its order."""
        if self.network is not None:
            self.network.bgr = True  # type: ignore[assignment]
            return self
        stems = [name for name, weight in self.weights.items() if weight.ndim == 4 and weight.shape[1] == 3]
        if len(stems) != 1:
            raise UserError(f"preprocess.bgr=true needs one first convolution. {self.path} has {len(stems)}.")
        return replace(self, weights=self.weights | {stems[0]: self.weights[stems[0]].flip(1)})

    def load_backbone(self, backbone: torch.nn.Module) -> None:
        """Copy the backbone's weights, or name the first one that the settings give another shape."""
        self._copy(backbone, "backbone.")

    def load_into(self, task: torch.nn.Module) -> None:
        """Copy the weights, or name the first one that the settings give another shape.

        Weights on the meta device are only compared. A head that is to be sharded stands here as such an
        outline of all its classes, so no rank waits for another or reads another's rows.
        """
        if self.is_bare:
            self.load_backbone(task.get_submodule("backbone"))
        else:
            self._copy(task, "")

    def _copy(self, module: torch.nn.Module, prefix: str) -> None:
        own = module.state_dict()
        saved = {key.removeprefix(prefix): x for key, x in self.weights.items() if key.startswith(prefix)}
        for name in own | saved:
            theirs, ours = (list(side[name].shape) if name in side else "absent" for side in (saved, own))
            if theirs != ours:
                raise UserError(
                    f"{self.path} does not fit these settings: {name} is {theirs} in the file and {ours} in "
                    f"the model.\n{self._cure(own, prefix)}"
                )
        module.load_state_dict({name: saved[name] for name in own if not own[name].is_meta}, strict=False)

    def _cure(self, own: Mapping[str, torch.Tensor], prefix: str) -> str:
        held, built = self.choices.get("backbone"), recognise(own)
        if prefix and held and built and held != built[0]:
            return f"It holds {held}, not {built[0]}. Leave backbone= out to take the file's."
        if self.preprocess:
            return "Leave out overrides of the backbone. A variant of this network can be given as ONNX."
        if self.is_bare:
            return "Set backbone, its keys and data.image_size as they were when these weights were trained."
        return "Leave out overrides that change the model, such as its backbone, loss, margin or input size."


def bare_checkpoint(
    path: Path, weights: Mapping[str, torch.Tensor], option: str | None, values: dict[str, Any]
) -> Checkpoint:
    """A backbone's state dict, with its option of the ``backbone`` group if that is known."""
    recipe = next(name for name, spec in registry.recipes().items() if spec.opens_bare_weights)
    choices = {"recipe": recipe} | ({"backbone": option} if option else {})
    weights = {f"backbone.{name}": weight for name, weight in weights.items()}
    return Checkpoint(path, recipe, [], choices, values, weights, is_bare=True)


def read_checkpoint(path: Path, *, for_own_class: bool = False) -> Checkpoint:
    """Open a ``.ckpt`` file, a run folder's ``last.ckpt`` or bare weights, and run nothing that it names.

    Unless they are ``for_own_class``, another family's weights come with the keys of our backbone for it.
    """
    if path.is_dir():
        usual = path / CHECKPOINTS / LAST
        path = next(filter(Path.exists, [path / LAST, usual, *(path / name for name in BARE_NAMES)]), usual)
    if not path.is_file():
        raise UserError(
            f"There is no checkpoint at {path}. Give a run's folder, a model's file, sface or a timm name."
        )
    refuse_lfs_pointer(path)
    if kind := _OTHER_MODELS.get(path.suffix.lower()):
        raise UserError(
            f"{path} is {kind} model, which is not read here.\n"
            "Give its PyTorch weights or, as checkpoint= or weights=, its ONNX file."
        )
    try:
        is_archive = zipfile.is_zipfile(path)  # torch before 1.6 wrote none, and only those can be mapped
        local_rank = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0"))
        if is_archive and local_rank == "0":  # the others read only their share
            _verify(path)
        content = _load_any(path, is_archive)
    except UserError:
        raise
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # damage surfaces as any of a dozen types
        if is_out_of_memory(error) and zipfile.is_zipfile(path):
            raise UserError(f"The machine is out of memory for opening {path}.") from error
        cure, other = "Download it again", path.with_name(BEST if path.name == LAST else LAST)
        if path.name in (LAST, BEST):
            cure = "Try the run's other checkpoint" + (f", {other}" if other.exists() else f" ({other.name})")
        elif path.suffix not in (".ckpt", ".safetensors") and not isinstance(error, zipfile.BadZipFile):
            cure = "Save the model's state_dict() rather than the model"
        raise UserError(
            f"{path} is damaged, or is not a checkpoint of plain tensors and values.\n"
            f"{cure}, or copy the file again."
        ) from error
    if bare := _bare(content, path, for_own_class):
        return bare
    about: Any = content.get("fulgurite") if isinstance(content, dict) else None
    match about:
        case {"format": int(version)} if version > FORMAT:
            raise UserError(f"{path} has format {version}; this release reads {FORMAT}. Upgrade fulgurite.")
        case {
            "recipe": str(recipe),
            "class_names": list(names),
            "settings": {"choices": dict(choices), "values": dict(values)},
        } if "state_dict" in content:
            step = content["global_step"] if all(key in content for key in _NEEDED_TO_RESUME) else None
            weights, record = content["state_dict"], _trained_on(about, path)
            about.pop("trained_on", None)  # mapped, it would keep the file on the disk
            saved = Checkpoint(path, recipe, names, choices, values, weights, about=about, step=step)
            return replace(saved, trained_on=record, stored_threshold=validated_threshold(content))
    raise UserError(
        f"{path} was not written by `fulgurite train`. Give a run's {LAST} or {BEST}, or a backbone.pt."
    )


def _bare(content: Any, path: Path, for_own_class: bool) -> Checkpoint | None:
    weights = bare_weights(content) or {}
    match state_dict_metadata(content):  # by export
        case {"fulgurite": {"format": 1, "backbone": str(option), "values": dict(values)} as notes}:
            values = {"data.kind": "other"} | values  # as a run without it
            bare = bare_checkpoint(path, weights, option, values)
            return replace(bare, trained_on=_trained_on(notes, path), stored_threshold=notes.get("threshold"))
    if not for_own_class and (model := published(content, path)):
        bare = bare_checkpoint(path, model.weights, model.option, {"data.kind": "crops"} | model.values)
        return replace(bare, preprocess=model.preprocess)
    if known := recognise(weights):
        return bare_checkpoint(path, weights, known[0], {"backbone.embedding_size": known[1]})
    return bare_checkpoint(path, weights, None, {}) if weights else None


def _load_any(path: Path, is_archive: bool) -> Any:
    """Only a known family's checkpoint may hold more than tensors and plain values, which is passed over."""
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    try:
        return _load(path, mmap=is_archive)
    except pickle.UnpicklingError:
        if is_archive and published(content := load_with_stand_ins(path), path):
            return content
        raise


def read_step(path: Path) -> int | None:
    """A checkpoint's step, without reading its tensors. None if the file is missing or damaged."""
    try:
        return int(_load(path)["global_step"])
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception:  # damage surfaces as any of a dozen types
        return None


def _load(path: Path, *, mmap: bool = True) -> Any:
    """Mapped, so that a rank reads only its own centres. Saving renames, which leaves a mapping whole."""
    return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)


def _trained_on(about: Mapping[str, Any], path: Path) -> TrainedOn | None:
    return TrainedOn.from_state(about["trained_on"], path) if "trained_on" in about else None


def _verify(path: Path) -> None:
    """Stream the file past its checksums, which torch writes but never compares."""
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if entry.CRC:  # torch can be told to leave them out
                with archive.open(entry) as stream:
                    while stream.read(2**20):
                        pass


def write_start(folder: Path, recipe: str, settings: Mapping[str, Any]) -> None:
    """Note a new run's settings, so that it can be resumed before it has a checkpoint."""
    with atomic_write(folder / START) as file:
        file.write(json.dumps({"version": _START_VERSION, "recipe": recipe, **settings}).encode())


def read_start(source: Path) -> Checkpoint | None:
    """The settings, without weights, of a run that ended before its first ``last.ckpt``."""
    folder = source.parent.parent if source.parts[-2:] == (CHECKPOINTS, LAST) else source
    path = folder / START
    if not path.is_file() or (folder / CHECKPOINTS / LAST).exists():
        return None
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        content = None
    match content:
        case {"version": int(version)} if version > _START_VERSION:
            raise UserError(f"{path} has version {version}. Upgrade fulgurite.")
        case {"recipe": str(recipe), "choices": dict(choices), "values": dict(values)}:
            return Checkpoint(path, recipe, [], choices, values, {}, step=0)
    raise UserError(f"{path} is damaged, and the run has no checkpoint. Start it again in an empty folder.")


class AtomicCheckpointIO(CheckpointIO):
    """Streams to a file in the same folder. Lightning's own may move one in from another file system."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic_write(Path(path)) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> Any:
        return _load(path)

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
