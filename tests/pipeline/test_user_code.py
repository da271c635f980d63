"""The engine follows the variables of the user's code and not those of a library, however either is installed."""

import importlib
import shutil
import site
import sys

import pytest

from phalanx.parallel.pipeline.replay.variables import Variables

COUNTER = """
CALLS = 0

def count():
    global CALLS
    CALLS += 1
"""
MODEL = """
import acme_helper, other_library
from torch import nn

class Model(nn.Module):
    def forward(self, x):
        acme_helper.count()
        other_library.count()
        return x
"""
USER_FILES = {"acme_model/__init__.py": MODEL, "acme_helper.py": COUNTER}
LIBRARY_FILES = {"other_library/__init__.py": COUNTER}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def as_wheel(folder, name, files):
    """Lays the files out as pip does."""
    record = "".join(f"{file},,\n" for file in files)
    metadata = {f"{name}-1.0.dist-info/METADATA": f"Name: {name}\n", f"{name}-1.0.dist-info/RECORD": record}
    return write(folder, files | metadata)


def as_checkout(folder, files, packages="."):
    """An editable install puts the same folder on the path."""
    write(folder, {"pyproject.toml": ""})
    return write(folder / packages, files)


def zipped(folder):
    return shutil.make_archive(folder, "zip", folder)


@pytest.fixture
def site_packages(tmp_path, monkeypatch):
    folder = tmp_path / "env" / "lib"
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(folder)])
    return folder


@pytest.fixture
def followed(tmp_path, monkeypatch):
    """Imports the model from the given places, and returns the globals that the engine follows."""

    def find(*places, build=lambda module: module.Model()):
        for place in places:
            monkeypatch.syspath_prepend(place)
        model = build(importlib.import_module("acme_model"))
        return {name for name, _ in Variables(model).named_values() if name.endswith("CALLS")}

    monkeypatch.chdir(tmp_path)
    yield find
    for name in ("acme_model", "acme_helper", "other_library"):
        sys.modules.pop(name, None)


OURS = {"acme_helper.CALLS"}


def test_a_pip_installed_model_and_the_rest_of_its_distribution_are_the_users(followed, site_packages):
    as_wheel(site_packages, "acme", USER_FILES)
    assert followed(as_wheel(site_packages, "other", LIBRARY_FILES)) == OURS


def test_a_subclass_of_a_pip_installed_model_counts_too(followed, site_packages):
    as_wheel(site_packages, "acme", USER_FILES)
    as_wheel(site_packages, "other", LIBRARY_FILES)
    assert followed(site_packages, build=lambda module: type("Mine", (module.Model,), {})()) == OURS


@pytest.mark.parametrize("packages", [".", "src"])
def test_a_helper_in_another_checkout_or_editable_install_is_the_users(followed, tmp_path, packages):
    project = as_checkout(tmp_path / "project", USER_FILES, packages)
    egg_info = {"other.egg-info/PKG-INFO": "Name: other\n", "other.egg-info/top_level.txt": "other_library\n"}
    other = as_checkout(tmp_path / "other", LIBRARY_FILES | egg_info, packages)
    assert followed(project, other) == {*OURS, "other_library.CALLS"}


def test_a_conda_package_needs_no_metadata_to_be_a_library(followed, tmp_path, site_packages):
    write(site_packages, LIBRARY_FILES | {"setup.py": ""})
    assert followed(write(tmp_path / "project", USER_FILES), site_packages) == OURS


def test_a_zipped_environment_may_hold_both(followed, tmp_path):
    write(tmp_path / "bundle", USER_FILES)
    assert followed(zipped(as_wheel(tmp_path / "bundle", "other", LIBRARY_FILES))) == OURS


def test_a_library_may_be_installed_into_a_folder_of_the_project(followed, tmp_path):
    project = as_checkout(tmp_path / "project", USER_FILES)
    assert followed(project, as_wheel(project / "vendor", "other", LIBRARY_FILES)) == OURS


@pytest.mark.parametrize("name", ["my-packages", "site-packages"])
def test_the_name_of_the_projects_folder_does_not_matter(followed, tmp_path, site_packages, name):
    as_wheel(site_packages, "other", LIBRARY_FILES)
    assert followed(write(tmp_path / name / "project", USER_FILES), site_packages) == OURS
