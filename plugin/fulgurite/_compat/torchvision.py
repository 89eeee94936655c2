"""Where torchvision's wheel keeps the libraries that it bundles."""

import importlib.util
from pathlib import Path


def bundled_nvjpeg() -> list[Path]:
    """The nvJPEG that was built for torch's CUDA, if the wheel has one. torchvision is not imported."""
    spec = importlib.util.find_spec("torchvision")
    if spec is None or spec.origin is None:
        return []
    package = Path(spec.origin).parent
    return [*package.with_name("torchvision.libs").glob("libnvjpeg*.so*"), *package.glob("nvjpeg64_*.dll")]
