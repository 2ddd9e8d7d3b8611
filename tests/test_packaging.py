"""What is shipped, and that it works away from the checkout."""

import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def run(*command, cwd=ROOT):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder)  # the wheel is built from the sdist
    return next(folder.glob("*.whl")), next(folder.glob("*.tar.gz"))


def test_the_archives_hold_what_they_need_and_nothing_else(built, need):
    tracked = run(need("git"), "ls-files", "contract_fixtures", "conformance", "schemas").splitlines()
    with zipfile.ZipFile(built[0]) as wheel, tarfile.open(built[1]) as sdist:
        in_wheel = {name for name in wheel.namelist() if ".dist-info/" not in name}
        in_sdist = {name.partition("/")[2] for name in sdist.getnames()}
    moved = (name.removeprefix("conformance/") for name in tracked)
    assert in_wheel == {f"contract_fixtures/{name}" if name.startswith("schemas/") else name for name in moved}
    assert {"contract_fixtures/py.typed", "layout_conformance/py.typed"} <= in_wheel
    assert in_sdist - set(tracked) == {".gitignore", "LICENSE", "PKG-INFO", "README.md", "pyproject.toml"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_works_in_an_empty_folder(source, built, tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    programs = tmp_path / "venv" / ("Scripts" if sys.platform == "win32" else "bin")
    project = tmp_path / "my project"
    project.mkdir()
    run(programs / "pip", "install", "-q", built[0] if source == "wheel" else f"git+{ROOT.as_uri()}", cwd=project)
    run(programs / "layout-conformance", "init", cwd=project)
    assert "Q4_0   ok" in run(programs / "pytest", "--layout-conformance", "--layout-report", "r.html", cwd=project)
    run(programs / "layout-conformance", "bundle", "build", "--formats", "Q4_K", "b.zip", cwd=project)
    run(programs / "layout-conformance", "bundle", "verify", "b.zip", cwd=project)
