import ast
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cutline
from cutline.errors import format_parameter, use_flag_names


@pytest.mark.parametrize(
    ("arguments", "keyword", "flag"),
    [
        (["min_confidence"], "`min_confidence`", "--min-confidence"),
        (["not_"], "`not_`", "--not"),
        (["overwrite", True], "`overwrite=True`", "--overwrite"),
        (["beam", 1], "`beam=1`", "--beam 1"),
        (["images", "my_`out`"], "`images='my_`out`'`", "--images my_`out`"),
        (["set", {"a.b_c": False}], "`set={'a.b_c': False}`", "--set a.b_c=false"),
    ],
)
def test_parameter_is_formatted_as_keyword_or_flag(arguments, keyword, flag):
    with use_flag_names(), ThreadPoolExecutor(1) as executor:
        assert executor.submit(format_parameter, *arguments).result() == flag
    assert format_parameter(*arguments) == keyword


def walk_code(node, skipped_types=()):
    """Yield the nodes under `node`, except docstrings and nodes of `skipped_types`."""
    for child in ast.iter_child_nodes(node):
        is_docstring = isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant)
        if not (is_docstring or isinstance(child, skipped_types)):
            yield child
            yield from walk_code(child, skipped_types)


def test_library_messages_contain_no_flags_and_are_not_formatted_at_import():
    package, violations = Path(cutline.__file__).parent, []
    for path in set(package.rglob("*.py")) - set(package.glob("cli/*.py")):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        for node in walk_code(tree):
            text = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
            # A whole shell command may contain flags, and so may a lone argument of one.
            if re.search(r"--[a-z]", text) and " " in text.strip() and not re.search(r"(^|`)(cutline|ray|curl) ", text):
                violations.append((path.name, node.lineno))
        for node in walk_code(tree, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            if isinstance(node, ast.Name) and node.id == "format_parameter":
                violations.append((path.name, node.lineno))
    assert violations == []
