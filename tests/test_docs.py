"""Runs the Python examples of the docs, and the notebooks, at a small budget."""

import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import nbclient
import nbformat
import pytest

import dbcem_jax as dj
from dbcem_jax.cli.parser import parse_arguments
from dbcem_jax.registry import get_algorithm_spec

ROOT = Path(__file__).parents[1]

# Compiling these two would take most of the time.
QUICK_SETTINGS = {"whiten": False, "dynamics_hidden_size": None}
SLOW_PAGES = ("library.md", "own-environment.md", "sweeps.md")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in SLOW_PAGES))
        for page in PAGES
        if find_code_blocks(page, "python")
    ],
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "wandb", mock.Mock())
    for name in ("dbcem-td3", "td3"):
        for key, value in QUICK_SETTINGS.items():
            monkeypatch.setitem(get_algorithm_spec(name).presets["fast"], key, value)
    train, sweep, names = dj.train, dj.sweep, {"__name__": __name__}
    monkeypatch.setattr(dj, "train", lambda algo, steps, **rest: train(algo, 100, **rest))
    monkeypatch.setattr(dj, "sweep", lambda algo, grid, steps: sweep(algo, grid, 100))
    for block in find_code_blocks(page, "python"):
        exec(block, names)
    assert names["dj"] is dj


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_resolve(page, working_directory):
    Path("my_td3.py").write_text(find_code_blocks(ROOT / "docs" / "extending.md", "python")[0])
    for command in re.findall(
        r"^dbcem ([^#\n]*)", "".join(find_code_blocks(page, "sh")), re.MULTILINE
    ):
        assert parse_arguments(command.split()).command_fn
    for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
        assert (page.parent / target).exists()


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * (path.name[0] in "1245"))
        for path in sorted(ROOT.glob("notebooks/*.ipynb"))
    ],
)
def test_notebooks_run(path, tmp_path, request):
    if "robot" in path.stem:
        pytest.importorskip("onnxruntime")
    if "watch" in path.stem:
        request.getfixturevalue("opengl")
    notebook = nbformat.read(path, as_version=4)
    (budget,) = [cell for cell in notebook.cells if "budget" in cell.metadata.get("tags", ())]
    budget.source = (
        "from dbcem_jax.registry import get_algorithm_spec\n"
        f"get_algorithm_spec('dbcem-td3').presets['fast'].update({QUICK_SETTINGS})\n"
        "STEPS, ITERATIONS = 100, 1"
    )
    nbclient.execute(notebook, cwd=tmp_path)
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())
    ]
    assert any("image/png" in data for data in shown)


def test_robot_guide_and_notebook_have_the_same_code():
    cells = [
        cell.source for cell in nbformat.read(ROOT / "notebooks/5_your_own_robot.ipynb", 4).cells
    ]
    for block in find_code_blocks(ROOT / "docs" / "robot.md", "(?:python|py)"):
        assert block.strip() in cells


def test_generated_pages_are_current():
    for name, build_fn in runpy.run_path(ROOT / "docs" / "generate.py")["PAGES"].items():
        assert build_fn() == (ROOT / "docs" / name).read_text(), "run python docs/generate.py"
