"""Fetch a file from the Hugging Face Hub, once."""

import hashlib
from pathlib import Path

from ..errors import UserError


class HubError(UserError):
    """The message is the cause alone. The caller knows the cure."""


def fetch(repository: str, name: str, sha256: str | None = None) -> Path:
    """The file in the Hub's cache, with no request made, or else a download. With ``sha256``, only that."""
    import huggingface_hub

    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, name)
        if isinstance(cached, str) and (not sha256 or sha256_of(Path(cached)) == sha256):
            return Path(cached)
        path = Path(huggingface_hub.hf_hub_download(repository, name, force_download=isinstance(cached, str)))
    except Exception as error:  # a download fails with the types of whichever HTTP client the Hub uses
        raise HubError(str(error).strip().partition("\n")[0]) from error
    if sha256 and (found := sha256_of(path)) != sha256:
        raise HubError(f"{path} has the SHA-256 {found}, not {sha256}, so it was not used.")
    return path


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
