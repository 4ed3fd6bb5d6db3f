"""The manual's code runs, its links resolve, and it covers every argument and name."""

import doctest
import importlib.util
import inspect
import re
import runpy
from pathlib import Path

import pytest
from support import run_script, skip_if_missing

import envfactory
from envfactory import registry

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC_MODULES = (
    *("randomization", "tasks.mujoco_task", "vector_env_factory"),
    *("factory", "registry", "simulator", "testing", "transforms", "adapters", "core.batch", "core.errors"),
    *("core.sensors", "vector.env", "vector.evaluation", "vector.evaluation_result", "vector.normalizer"),
)
BLOCK = re.compile(r"(?:<!-- needs: ([\w, ]+) -->\n)?```python\n(.*?)```", re.DOTALL)


@skip_if_missing("envpool", "dm_control", "vizdoom", "trimesh")
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    blocks = [
        code
        for modules, code in BLOCK.findall(page.read_text())
        if all(map(importlib.util.find_spec, re.findall(r"\w+", modules)))
    ]
    assert run_script(tmp_path, "\n".join([*blocks, "print('done')"])).endswith("done\n")


@skip_if_missing("cv2", "pygame", "av")
@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_docstring_examples_run(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_simulators", dict(registry._simulators))  # Some examples call register().
    module = importlib.import_module(f"envfactory.{module_name}")
    assert not doctest.testmod(module, extraglobs={"envfactory": envfactory}).failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor


def test_the_reference_has_the_current_table_of_arguments():
    """If this fails, run scripts/update_reference.py."""
    expected = runpy.run_path(str(ROOT / "scripts/update_reference.py"))["build_reference"]()
    assert "| `env_id` | required |" in expected
    assert (ROOT / "docs/reference.md").read_text() == expected


def test_every_public_name_has_a_docstring_with_an_example():
    public_objects = {name: getattr(envfactory, name) for name in envfactory.__all__}
    with envfactory.vectorized("CartPole-v1", gae_gamma=0.9) as envs:
        for cls in (type(envs), type(envs.normalizer)):
            public_objects |= {f"{cls.__name__}.{name}": member for name, member in vars(cls).items() if name[0] != "_"}
    for module in (envfactory.adapters, envfactory.randomization, envfactory.testing, envfactory.transforms):
        for name, member in inspect.getmembers(module, inspect.isfunction):
            if member.__module__ == module.__name__ and name[0] != "_":
                public_objects[name] = member
    documented_names = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES)))
    missing = [
        name
        for name, value in public_objects.items()
        if callable(value) and name.rpartition(".")[2] in documented_names and ">>>" not in (value.__doc__ or "")
    ]
    assert missing == []
