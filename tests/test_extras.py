"""Each Make target installs what it needs, so that it works as the first one run on a fresh clone."""

import json
import re
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
RULES = dict(re.findall(r"(?m)^([a-z0-9-]+):(.*##.*\n(?:\t.*\n)*)", (ROOT / "Makefile").read_text()))


def requirements(extra):
    found = {}
    for requirement in map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"][extra]):
        found[requirement.name.replace("-", "_")] = requirement
        for inner in requirement.extras if requirement.name == "jaxflash" else ():
            found |= requirements(inner)
    return found


def source(path):
    if path.suffix == ".py":
        return path.read_text()
    return "\n".join("".join(cell["source"]) for cell in json.loads(path.read_text())["cells"] if "outputs" in cell)


@pytest.mark.parametrize(("extra", "pattern"), [("examples", "examples/*.py"), ("notebooks", "notebooks/*.ipynb")])
def test_an_extra_has_all_that_its_files_import(extra, pattern):
    code = "\n".join(map(source, ROOT.glob(pattern)))
    imported = set(re.findall(r"(?m)^(?:import|from) (\w+)", code)) - sys.stdlib_module_names - {"examples", "jaxflash"}
    assert "jax" in imported
    assert imported - requirements(extra).keys() == set()


def test_the_notebooks_get_a_tokenizers_with_the_interface_that_the_examples_use():
    assert "1.0.0" not in requirements("notebooks")["tokenizers"].specifier


@pytest.mark.parametrize(
    ("command", "extra"),
    [(r"\$\(PYTEST\)|\$\(BIN\)/pytest", "test"), ("RUN_NOTEBOOKS", "notebooks"), ("/ruff", "lint")],
)
def test_a_target_depends_on_the_extra_whose_command_it_runs(command, extra):
    users = {target: rule.split("##")[0].split() for target, rule in RULES.items() if re.search(command, rule)}
    assert users
    assert [target for target, needs in users.items() if f".venv/extra-{extra}" not in needs] == []
