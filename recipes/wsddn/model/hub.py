"""Find a pretrained model's files, on the Hugging Face Hub or in a local folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...config.overrides import expand_home
from ...errors import UserError
from ...system.hub import fetch
from ...system.out_of_memory import is_out_of_memory

CONFIG, WEIGHTS = "config.json", "model.safetensors"


def model_file(name: str, file: str) -> Path:
    """Download the file, unless it is in the Hub's cache or ``name`` is a folder."""
    folder = expand_home(name)
    return folder / file if folder.is_dir() else fetch(name, file)


@contextmanager
def loading(key: str, name: str, other_cure: str = "") -> Iterator[None]:
    """Turn a failure to load the model that the setting ``key`` names into a message."""
    try:
        yield
    except Exception as error:  # a wrong or damaged file surfaces as any of a dozen types
        if is_out_of_memory(error):
            raise
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot load {key}={name}: {reason}\nGive a model on the Hugging Face Hub, which needs the "
            f"network once, or a folder with its {CONFIG} and {WEIGHTS}: {key}=FOLDER.{other_cure}"
        ) from error
