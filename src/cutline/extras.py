"""Error messages that explain how to install a missing optional dependency."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from cutline.errors import CutlineError

_FULLY_SUPPORTED_PYTHON = "3.14"
_TORCH_INDEX_URL = "https://download.pytorch.org/whl/"


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Turn an `ImportError` into installation advice for `extra`, a key of pyproject.toml's optional-dependencies."""
    try:
        yield
    except ImportError as error:
        raise CutlineError(f"This {describe_missing_extra(extra)}") from error


def describe_missing_extra(extra: str) -> str:
    """Return an error message without its subject: "needs the extra ...", and how to install it."""
    if _get_requirements(extra) == _get_requirements(extra, python_version=_FULLY_SUPPORTED_PYTHON):
        return f"needs the extra {extra}. Install it with: {_build_install_command(extra)}"
    return (
        f"needs the extra {extra}, which has no build for Python {sys.version_info[0]}.{sys.version_info[1]}. "
        f"Install Cutline with that extra on Python {_FULLY_SUPPORTED_PYTHON}."
    )


def _build_install_command(extra: str) -> str:
    """List the extra's requirements, because `cutline[extra]` could resolve to an unrelated package on an index.

    The command names this interpreter, because the shell's pip does not install into the environments of `run.py` and
    pipx.
    """
    from importlib.metadata import version

    if find_spec("pip"):
        arguments, build_option = [sys.executable, "-m", "pip", "install"], f"--extra-index-url={_TORCH_INDEX_URL}"
    else:  # uv's environments have no pip.
        arguments, build_option = ["uv", "pip", "install", "--python", sys.executable], "--torch-backend="
    # timm needs torchvision, which loads only with the PyTorch build, such as 2.16.0+cpu, that it was compiled for.
    if extra == "timm" and (torch_build := version("torch").partition("+")[2]):
        arguments.append(build_option + torch_build)
    if extra == "ocr":  # Only RapidOCR's model files are used. Its dependency pyclipper has no wheel for Python 3.15.
        arguments.append("--no-deps")
    arguments += _get_requirements(extra)
    # Double quotes work in every shell.
    return " ".join(argument if re.fullmatch(r"[\w./:\\-]+", argument) else f'"{argument}"' for argument in arguments)


def _get_requirements(extra: str, **environment: str) -> list[str]:
    """Return the requirements that `extra` adds on this platform. `environment` overrides marker variables."""
    from importlib.metadata import requires

    from packaging.requirements import Requirement

    return [
        str(requirement).partition(";")[0]
        for requirement in map(Requirement, requires("cutline") or ())
        if (marker := requirement.marker)
        and marker.evaluate(environment | {"extra": extra})
        and not marker.evaluate(environment | {"extra": ""})
    ]
