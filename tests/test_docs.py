"""Every page of the manual: its Python runs and its commands compose. ``make docs`` checks its links."""

import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir
from lightning import Trainer

from fulgurite import functional
from fulgurite.recipes.backbones import MobileFaceNet
from fulgurite.recipes.cli import main
from fulgurite.recipes.config import composition, planning

from . import manual
from .manual import PAGES, ROOT
from .test_package import PACKAGES

# The pages whose Python needs more than an empty folder, and the test that runs it.
RUN_APART = {
    "CONTRIBUTING.md": "tests/test_docs.py::test_the_contributors_op_works",
    "docs/config.md": "tests/test_docs.py::test_the_hydra_app_gets_its_parts",
    "docs/export.md": "tests/recipes/inference/test_export.py::test_the_docs_example_runs",
    "docs/identify.md": "tests/recipes/face/gallery/test_identify.py::test_the_docs_example_runs",
    "docs/predict.md": "tests/recipes/inference/test_embedder.py::test_the_docs_examples_run",
}
PUBLIC_MODULES = ["fulgurite", *(f"fulgurite.{name}" for name in ("data", "functional", "models", "recipes"))]
SELF_CONTAINED = [page for page in PAGES if manual.blocks(page, "python") and page not in RUN_APART]
COMMANDS = {" ".join(arguments): arguments for page in PAGES for arguments in manual.commands(page)}

CONTRIBUTORS_CHECK = """
import os, torch, fulgurite.kernels.squared_relu
from fulgurite.ops.squared_relu import squared_relu

x = torch.randn(3, 700, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
for os.environ["FULGURITE_BACKEND"] in ("triton", "torch"):
    torch.testing.assert_close(y := squared_relu(x), x.relu() ** 2)
    torch.testing.assert_close(torch.autograd.grad(3 * y.sum(), x)[0], 6 * x.relu())
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def execute(page, **given):
    """Run each Python block by itself, as a reader would paste it, and give the names that each made."""
    scopes = []
    for number, code in enumerate(manual.blocks(page, "python"), 1):
        scopes.append({"__name__": __name__, **given})
        exec(compile(code, f"{page}, block {number}", "exec"), scopes[-1])
    return scopes


@pytest.mark.parametrize("page", PAGES)
def test_no_block_escapes_the_tests_under_another_name(page):
    assert manual.languages(page) <= {"python", "sh", "bash", "yaml", "toml", "json", "csv", "text"}
    assert len(manual.blocks(page, "python")) == manual.read(page).count("```python")


@pytest.mark.parametrize("page", SELF_CONTAINED)
def test_the_examples_run(page):
    assert execute(page)


@pytest.mark.parametrize(("page", "test"), RUN_APART.items())
def test_a_page_that_is_run_apart_has_its_test(page, test):
    file, name = test.split("::")
    body = manual.read(file).partition(f"\ndef {name}(")[2].partition("\n\n\n")[0]
    assert f'{Path(page).name}"' in body
    assert manual.blocks(page, "python")


def test_the_hydra_app_gets_its_parts(tmp_path):
    (app,) = manual.blocks("docs/config.md", "yaml")
    (tmp_path / "app.yaml").write_text(app)
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        (made,) = execute("docs/config.md", config=compose("app"))
    assert made["head"].m2 == 0.5
    assert made["scheduler"].optimizer.param_groups[0]["params"][0] is made["head"].centers


def test_the_verifier_measures_pairs():
    verifier = execute("docs/metrics.md")[0]["Verifier"](torch.nn.Identity())
    pairs = [(torch.ones(4), torch.ones(4) * (1 if n % 2 else -1), n % 2, n) for n in range(40)]
    trainer = Trainer(accelerator="cpu", logger=False)
    (figures,) = trainer.validate(verifier, torch.utils.data.DataLoader(pairs, batch_size=8))
    assert figures["accuracy"] == 1


@pytest.mark.slow
def test_the_contributors_op_works(tmp_path):
    """Each block goes to the path in its opening comments, in a copy of the package."""
    for folder, package in PACKAGES.items():
        shutil.copytree(ROOT / folder, tmp_path / package)
    for code in manual.blocks("CONTRIBUTING.md", "python"):
        folder, name = re.search(rf"^# ({'|'.join(PACKAGES)})/(\S+)$", code, re.MULTILINE).groups()
        file = tmp_path / PACKAGES[folder] / name
        file.parent.mkdir(exist_ok=True)
        file.write_text(code, encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "-c", CONTRIBUTORS_CHECK], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0 and "error:" not in done.stderr, done.stderr


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """One of each recipe, with its default settings and no weights."""
    files = []
    for recipe in sorted(
        composition.groups()["recipe"], key=lambda name: name != "face"
    ):  # the likeliest first
        saved = planning.plan("train", [f"recipe={recipe}", "data.root=photos"]).saved()
        about = {"format": 1, "recipe": recipe, "class_names": [], "settings": saved}
        files.append(tmp_path_factory.mktemp(recipe) / "last.ckpt")
        position = {"global_step": 1, "batches_per_epoch": 1, "loops": {}, "optimizer_states": []}
        torch.save({"state_dict": {}, "fulgurite": about, **position}, files[-1])
    files.append(tmp_path_factory.mktemp("bare") / "backbone.pt")  # which alone takes preprocess
    torch.save(MobileFaceNet().state_dict(), files[-1])
    return files


def composes(arguments, checkpoints):
    """Whether the real command takes these settings, with some recipe's checkpoint where it names one."""
    source = re.compile(r"^(checkpoint|resume|weights)=.*")
    for file in checkpoints if any(map(source.match, arguments)) else [None]:
        typed = [f"{found[1]}={file}" if (found := source.match(word)) else word for word in arguments]
        if main([*typed, "--cfg", "job"]) == 0:
            return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize("line", COMMANDS)
def test_the_command_composes(line, checkpoints):
    for kind, name in re.findall(r"hydra/(launcher|sweeper)=([a-z]+)", line):
        pytest.importorskip(f"hydra_plugins.hydra_{name}_{kind}")
    assert composes(COMMANDS[line], checkpoints)


@pytest.mark.parametrize(
    "line", ["train preset=ms1m", "train recipe=face data.rot=faces", "predict checkpoint=RUN input=a topk=2"]
)
def test_a_wrong_command_would_be_noticed(line, checkpoints):
    assert not composes(line.split(), checkpoints)


@pytest.mark.slow
def test_the_api_reference_has_every_public_name(tmp_path):
    """A name without a docstring is left out of the reference, so this finds those too."""
    pytest.importorskip("mkdocstrings")
    build = [sys.executable, "-m", "mkdocs", "build", "-q", "-f", ROOT / "mkdocs.yml", "-d", tmp_path]
    subprocess.run(build, check=True)
    html = "".join(page.read_text(encoding="utf-8") for page in tmp_path.glob("reference/*.html"))
    public = {f"{module}.{name}" for module in PUBLIC_MODULES for name in import_module(module).__all__}
    assert public - set(PUBLIC_MODULES) - set(re.findall(r'<h\d id="([\w.]+)"', html)) == set()


def test_the_readme_links_every_page():
    linked = {link.partition("#")[0] for link in manual.links("README.md")}
    assert {page for page in PAGES if Path(page).parent.name == "docs"} - linked == set()


@pytest.mark.parametrize("op", [name for name in functional.__all__ if name.islower()])
def test_every_op_has_a_page_with_its_formula(op):
    (page,) = [page for page in PAGES if manual.read(page).startswith(f"# `{op}`")]
    assert "\n## Formula\n" in manual.read(page)
    assert Path(page).name in manual.links("docs/ops.md")
