"""Packaging: the wheel, the source archive, the extras and shell completion."""

import ast
import email
import os
import re
import shlex
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib.metadata import PathDistribution, packages_distributions
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder
from packaging.markers import default_environment
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import cutline
from cutline.cli.main import main
from cutline.extras import require_extra

ROOT = Path(__file__).parents[1]
SOURCES = [path for path in (ROOT / "src/cutline").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
DIST_INFO = f"cutline-{cutline.__version__}.dist-info"


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    """The source archive, and the wheel that is built from it."""
    directory = tmp_path_factory.mktemp("built")
    with tarfile.open(next(SdistBuilder(str(ROOT)).build(directory=str(directory)))) as archive:
        archive.extractall(directory, filter="data")
    source = directory / f"cutline-{cutline.__version__}"
    with zipfile.ZipFile(
        next(WheelBuilder(str(source)).build(directory=str(directory), versions=["standard"]))
    ) as wheel:
        wheel.extractall(directory / "wheel")
    return source, directory / "wheel"


def test_the_wheel_contains_the_whole_package_and_no_tests(distributions):
    source, wheel = distributions
    packaged_files = {path.relative_to(wheel) for path in (wheel / "cutline").rglob("*") if path.is_file()}
    assert packaged_files == {path.relative_to(ROOT / "src") for path in SOURCES} >= {Path("cutline/py.typed")}
    assert {path.name for path in wheel.iterdir()} == {"cutline", DIST_INFO}
    assert (wheel / DIST_INFO / "licenses/LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()
    assert not (source / "tests").exists()


def test_every_library_that_is_imported_is_declared(distributions):
    requirements = email.message_from_bytes((distributions[1] / DIST_INFO / "METADATA").read_bytes()).get_all(
        "Requires-Dist"
    )
    assert "cutline" not in {
        Requirement(requirement).name for requirement in requirements
    }  # On an index, the name may be unrelated.
    declared = {
        canonicalize_name(Requirement(requirement).name)
        for requirement in requirements
        if "extra == 'dev'" not in requirement
    }
    modules = set()
    for node in (node for path in SOURCES if path.suffix == ".py" for node in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            modules |= {name.partition(".")[0] for name in names}
    providers = packages_distributions()
    third_party_modules = modules - sys.stdlib_module_names - {"cutline"}
    declared_modules = {
        name for name in third_party_modules if declared & set(map(canonicalize_name, providers.get(name, [name])))
    }
    assert third_party_modules == declared_modules


@pytest.fixture
def get_missing_extra_message(distributions, monkeypatch):
    """A function that returns the error message for an extra, as the built wheel gives it on a Python version."""
    monkeypatch.setattr("importlib.metadata.distribution", lambda name: PathDistribution(distributions[1] / DIST_INFO))

    def get_message(extra, python_version="3.14"):
        environment = default_environment() | {"python_version": python_version}
        monkeypatch.setattr("packaging.markers.default_environment", environment.copy)
        with pytest.raises(cutline.CutlineError, match=f"the extra {extra}") as caught, require_extra(extra):
            raise ImportError
        return str(caught.value)

    return get_message


@pytest.mark.parametrize("has_pip", [True, False])
def test_a_missing_extra_names_its_own_libraries_and_this_interpreter(get_missing_extra_message, has_pip, monkeypatch):
    monkeypatch.setattr("cutline.extras.find_spec", lambda name: has_pip)
    monkeypatch.setattr("importlib.metadata.version", lambda name: "2.16.0+cpu")
    monkeypatch.setattr(sys, "executable", python := "/my env/python")
    installer = [python, "-m", "pip", "install"] if has_pip else ["uv", "pip", "install", "--python", python]
    build_option = "--extra-index-url=https://download.pytorch.org/whl/cpu" if has_pip else "--torch-backend=cpu"
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for extra in extras.keys() - {"dev"}:
        command = get_missing_extra_message(extra).partition("with: ")[2]
        arguments = list(shlex.shlex(command, posix=True, punctuation_chars=True))  # A bare > would redirect.
        requirements = sorted(str(Requirement(line.partition(";")[0])) for line in extras[extra])
        assert arguments == [*installer, *{"timm": [build_option], "ocr": ["--no-deps"]}.get(extra, []), *requirements]


@pytest.mark.parametrize("extra", ["heic", "ray"])
def test_an_extra_without_a_build_names_the_python_version_that_has_one(get_missing_extra_message, extra):
    message = get_missing_extra_message(extra, "3.15")
    assert "has no build for Python" in message
    assert message.endswith("on Python 3.14.")


def test_serve_without_its_extra_says_how_to_get_it(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "cutline.server.run", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve"]) == 2
    assert re.search(r'pip install .*"fastapi', capsys.readouterr().err)


@pytest.mark.skipif(os.name == "nt", reason="needs bash")
def test_bash_completes_commands_and_options_and_falls_back_to_file_names(capsys):
    assert main(["--completion", "bash"]) == 0
    tab = 'tab() { COMP_WORDS=(cutline "$@"); COMP_CWORD=$#; _cutline; echo "${COMPREPLY[@]}"; }'
    script = f"{capsys.readouterr().out}\n{tab}\ntab cap; tab train --rec; complete -p cutline"
    lines = subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout.splitlines()
    assert lines == ["caption", "--recipe", "complete -o default -F _cutline cutline"]
