"""Importing a user's plugin class, named as `module:Class`."""

import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cutline.errors import CutlineError, format_parameter

_ADVICE = "Install its module, or run from the directory that contains it."


def import_plugin_class(name: str, role: str, *required_methods: str) -> Any:
    """The working directory is searched last, so that it cannot shadow an installed module."""
    sys.path.append(str(Path.cwd()))
    try:
        plugin_class = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise CutlineError(f"The {role} {name} cannot be imported: {error}. {_ADVICE}") from error
    finally:
        sys.path.pop()
    if not isinstance(plugin_class, type) or not all(hasattr(plugin_class, method) for method in required_methods):
        raise CutlineError(f"The {role} {name} must be a class that has {' and '.join(required_methods)}.")
    return plugin_class


def check_plugins_trusted(model_directory: Path, plugin_names: Sequence[str], trust_code: bool) -> None:
    if plugin_names and not trust_code:
        names = ", ".join(repr(name)[1:-1] for name in plugin_names)  # With control characters escaped
        raise CutlineError(
            f"{model_directory} needs code that is not Cutline's: {names}. "
            f"If you trust it, pass {format_parameter('trust_code', True)}."
        )
