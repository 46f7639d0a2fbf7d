"""How pytest runs the course: in a fresh workspace, solutions in full, learner notebooks small."""

import os
import shutil
import tempfile

import pytest

from labs.system.gpus import usable_gpus

CHOSEN_TIER = os.environ.get("BOOTCAMP_TIER", "")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow system tests")


def pytest_configure(config):
    workspace = tempfile.mkdtemp(prefix="workspace-")
    config.add_cleanup(lambda: shutil.rmtree(workspace, ignore_errors=True))
    os.environ["BOOTCAMP_WORKSPACE"] = workspace
    os.environ.pop("BOOTCAMP_SWEDISH", None)  # the recorded outputs are the default corpus's


def pytest_collectstart(collector):
    if hasattr(collector, "skip_compare"):  # a notebook: standard error carries only progress
        collector.skip_compare += ("stderr",)


def pytest_collection_modifyitems(config, items):
    has_gpu = bool(usable_gpus())
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--all"):
            item.add_marker(pytest.mark.skip(reason="a slow system test: run with --all"))
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Runs before nbval starts a notebook's kernel."""
    is_solution = item.path.parent.name == "solutions"
    os.environ["BOOTCAMP_TIER"] = CHOSEN_TIER if is_solution else "smoke"
