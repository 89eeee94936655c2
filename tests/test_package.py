import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = {"plugin/fulgurite": "fulgurite", "recipes": "fulgurite/recipes", "configs": "fulgurite/configs"}


def test_the_wheel_holds_every_source_file(tmp_path):
    expected = set()
    for folder, package in FOLDERS.items():
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
        files = [path for path in (tmp_path / folder).rglob("*") if path.suffix in (".py", ".yaml", ".typed")]
        expected |= {f"{package}/{path.relative_to(tmp_path / folder).as_posix()}" for path in files}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("fulgurite/")} == expected


def test_the_library_imports_neither_recipes_nor_hydra_nor_wandb():
    code = "import sys, fulgurite; assert 'torch' not in sys.modules; from fulgurite import *"
    code += "; print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)
    modules = set(run.stdout.split())
    assert "fulgurite.functional" in modules
    assert not modules & {"fulgurite.recipes", "hydra", "wandb"}
