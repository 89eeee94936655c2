"""The package as users get it: built, installed apart from the checkout, and run from another folder."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PACKAGES = {"plugin/fulgurite": "fulgurite", "recipes": "fulgurite/recipes", "configs": "fulgurite/configs"}
FOLDERS = (*PACKAGES, "docs", "examples", "scripts", "tests", ".ci")
FILES = ("pyproject.toml", "MANIFEST.in", "Makefile", "mkdocs.yml", "README.md", "CONTRIBUTING.md", "LICENSE")

TWO_STEPS = ("trainer=cpu", "trainer.max_steps=2", "trainer.limit_val_batches=0", "logger=csv")
TINY = {
    "face": ("backbone.width=4", "data.image_size=12"),
    "classify": ("backbone.width=4", "data.image_size=8"),
    "wsddn": ("data.scales=[24]", "cscm.start_batch=1"),
}

TRAIN_EACH = """\
import json, pathlib, sys
from importlib.metadata import entry_points

(command,) = entry_points(group="console_scripts", name="fulgurite")
for line in json.loads(sys.argv[1]):
    assert command.load()(line) == 0
files = {name: module.__file__ for name, module in sys.modules.items() if name.startswith("fulgurite")}
pathlib.Path("loaded.json").write_text(json.dumps(files))
"""

USERS_MODULE = """\
import fulgurite
from fulgurite import MarginSoftmaxLoss, functional

reveal_type(MarginSoftmaxLoss.arcface(10, 64))
reveal_type(functional.svm_loss)
fulgurite.Augment(degrees="ten")
fulgurite.Augmnet()
"""


def run(*command, cwd, status=0):
    """Give a command's output. It gets none of the caller's Python paths, nor the state of a git hook."""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "MYPY", "GIT_"))
    }
    environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def build(kind, project, into):
    run(
        sys.executable, "-c", f"import setuptools.build_meta as m; m.build_{kind}({str(into)!r})", cwd=project
    )
    (archive,) = into.iterdir()
    return archive


def install(requirement, home):
    """Install into a new environment that borrows this one's dependencies, and give its ``bin``.

    Python does not read the ``.pth`` files of a borrowed folder, so an editable install stays out of reach.
    """
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    borrowed = [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"
    run(home / "bin/python", "-m", "pip", "install", *offline, "--ignore-installed", requirement, cwd=home)
    return home / "bin"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working files, which need be in no repository."""
    folder = tmp_path_factory.mktemp("source")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in FILES:
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def unpacked_sdist(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    sdist = build("sdist", shutil.copytree(source, folder / "project"), folder / "dist")
    shutil.unpack_archive(sdist, folder / "unpacked")
    return next((folder / "unpacked").iterdir())


@pytest.fixture(scope="module")
def wheel(unpacked_sdist, tmp_path_factory):
    """Built from the sdist, as a release's is."""
    return build("wheel", unpacked_sdist, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("from_wheel"))


@pytest.fixture(scope="module")
def from_git(source, tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("needs git")
    repository = shutil.copytree(source, tmp_path_factory.mktemp("git") / "fulgurite")
    if (ROOT / ".gitignore").exists():  # so that a source file that it hides is missed here too
        shutil.copy(ROOT / ".gitignore", repository)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "Working files"]):
        run("git", *step, cwd=repository)
    return install(f"git+{repository.as_uri()}", tmp_path_factory.mktemp("from_git"))


def test_the_sdist_holds_the_source_the_manual_and_the_tests(source, unpacked_sdist):
    assert files_in(source) - files_in(unpacked_sdist) == set()


def test_the_wheel_holds_every_source_file(source, wheel):
    expected = {
        f"{package}/{name}" for folder, package in PACKAGES.items() for name in files_in(source / folder)
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_an_install_from_git_equals_the_wheels(from_wheel, from_git):
    def contents(installed):
        (packages,) = installed.parent.glob("lib/*/site-packages")
        files = [*packages.glob("fulgurite/**/*.*"), *packages.glob("fulgurite-*/entry_points.txt")]
        return {file.relative_to(packages): file.read_bytes() for file in files if file.suffix != ".pyc"}

    assert contents(from_git) == contents(from_wheel) != {}
    for installed in (from_wheel, from_git):
        assert "recipe: face" in run(
            installed / "fulgurite", "train", "recipe=face", "--cfg", "job", cwd=installed
        )


def test_an_installed_copy_trains_every_recipe(from_wheel, tmp_path):
    recipes = [path.stem for path in ROOT.glob("configs/recipe/*.yaml")]
    lines = [
        ["train", f"recipe={recipe}", *TWO_STEPS, *TINY.get(recipe, ()), f"output_dir={recipe}"]
        for recipe in recipes
    ]
    run(from_wheel / "python", "-c", TRAIN_EACH, json.dumps(lines), cwd=tmp_path)

    loaded = json.loads((tmp_path / "loaded.json").read_text())
    for recipe in recipes:
        metrics = json.loads((tmp_path / recipe / "metrics.json").read_text())
        assert metrics["step"] == 2 and metrics["train/loss"] > 0
        assert (tmp_path / recipe / "checkpoints/last.ckpt").is_file()
        assert {"fulgurite.configs", f"fulgurite.recipes.{recipe}.recipe"} <= set(loaded)
    assert [file for file in loaded.values() if not Path(file).is_relative_to(from_wheel.parent)] == []


def test_a_users_mypy_sees_the_installed_types(from_wheel, tmp_path):
    (tmp_path / "mine.py").write_text(USERS_MODULE)
    # Reading torch's and Lightning's own types would take a minute.
    only_ours = "[mypy]\nfollow_imports = skip\n[mypy-fulgurite.*]\nfollow_imports = normal\n"
    (tmp_path / "mypy.ini").write_text(only_ours)
    report = run(from_wheel / "python", "-m", "mypy", "mine.py", cwd=tmp_path, status=1).splitlines()
    assert len(report) == 5, report
    assert "fulgurite.losses.margin.MarginSoftmaxLoss" in report[0]
    assert "squared: bool" in report[1]
    assert 'Argument "degrees" to "Augment" has incompatible type "str"' in report[2]
    assert 'no attribute "Augmnet"' in report[3]


def test_importing_the_package_does_not_wait_for_torch():
    code = "import sys, fulgurite, fulgurite.recipes; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
