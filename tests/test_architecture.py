"""Imports point one way, and the parts that promise to be quick load no torch."""

import ast
import subprocess
import sys

import pytest

from labs.cli.main import COMMANDS
from labs.system.paths import PACKAGE_ROOT

LAYERS = [
    {"data_prep"},
    {"labs.spec", "labs.system", "labs.compat"},
    {"labs.parallel", "labs.estimate"},
    {"labs.model"},
    {"labs.train", "labs.profiling"},
    {"labs.course"},
    {"labs.cli"},
]


def layer(module):
    return next(
        (
            n
            for n, names in enumerate(LAYERS)
            if any(f"{module}.".startswith(f"{name}.") for name in names)
        ),
        None,
    )


def test_imports_point_one_way():
    upward = []
    for path in [*PACKAGE_ROOT.glob("labs/*/**/*.py"), *PACKAGE_ROOT.glob("data_prep/**/*.py")]:
        own = layer(".".join(path.relative_to(PACKAGE_ROOT).parts))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                stem = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for module in (stem + alias.name for alias in node.names):
                    heavy = own == 0 and module.startswith(("torch", "megatron"))
                    if heavy or (layer(module) or 0) > own:
                        upward.append(f"{path.name}: {module}")
    assert upward == []


def test_no_command_loads_torch_before_it_needs_a_rank():
    probe = f"""
import contextlib, sys
from labs.cli.main import main
for name in {sorted(set(COMMANDS) - {"python"})}:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
sys.exit("torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("usage: bootcamp")) == (0, len(COMMANDS) - 1)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_is_in_the_manual(name):
    assert f"`{name}" in (PACKAGE_ROOT / "docs" / "commands.md").read_text()
