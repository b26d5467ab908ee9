"""Runs the manual's examples in page order on tiny networks, and checks its links."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
from cyclopts import MissingArgumentError
from markdown_it import MarkdownIt

import cutline
from cutline.cli.app import app
from cutline.cli.main import main
from cutline.generation.presets import load_preset
from cutline.training import recipe
from tests import tiny
from tests.manual import ROOT, create_example_files, save_tiny_models
from tests.serving import TOKEN, start_server

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The examples that do not run. Any `cutline` command in them is still parsed.
SKIP_PATTERNS = {
    "a benchmark, which needs the public data": r"^python benchmarks/",
    "an installation, or the tests themselves": r"^pip install |^python run\.py test",
    "a server that blocks": r"^(cutline|python run\.py) serve",
    "a cluster, or several processes": r"--ray\b|\bray=|^(ray|torchrun|accelerate) ",
    "a model server, which backends/test_openai.py covers": r"\bopenai:",
    "packaged embeddings that fit only the real SigLIP, which annotators/ covers": r"--auto-keywords",
    "not a command": r"^tokeni[sz]er:",
}
PROGRAM_MARKERS = {"curl": "curl ", "exiftool": "--write embed"}


def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def get_inline_tokens(page):
    return [child for token in parse_page(page) for child in token.children or ()]


def iter_examples(page):
    """Yield (language, text) for each Python or TOML code block, and for each command of a shell block."""
    for token in parse_page(page):
        if token.type == "fence" and token.info in ("python", "toml"):
            yield token.info, token.content
        elif token.type == "fence" and token.info in ("", "sh", "bash"):
            lines = [line.strip() for line in token.content.replace("\\\n", " ").splitlines()]
            yield from (("shell", line) for line in lines if line and not line.startswith("#"))


def extract_cutline_arguments(line):
    match = re.search(r"(?:^|\s)(?:cutline|run\.py(?! test)) (.*)", line)
    return match and shlex.split(match[1], comments=True)


def check_arguments(arguments):
    command, _, _ = app.parse_args(arguments, exit_on_error=False, print_error=False, help_on_error=False)
    assert command.__module__.startswith("cutline.") or "--help" in arguments


@pytest.fixture(scope="module")
def example_directory(private_cache, tmp_path_factory, tiny_siglip, tiny_smolvlm, tiny_resnet):
    models = save_tiny_models(tmp_path_factory.mktemp("models"), tiny_siglip, tiny_smolvlm, tiny_resnet)
    directory = create_example_files(tmp_path_factory.mktemp("files"))
    for publisher in models.iterdir():
        (directory / publisher.name).symlink_to(publisher)
    read_recipe_table = recipe._read_recipe_table

    def read_one_epoch_recipe(name):
        table = read_recipe_table(name)
        return table | {"training": table.get("training", {}) | {"epochs": 1}}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recipe, "_read_recipe_table", read_one_epoch_recipe)
        # A model without a tiny replacement must fail instead of being downloaded.
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setitem(sys.modules, "pycocoevalcap", None)  # As in a plain install. METEOR's tables are slow to convert.
        patch.chdir(directory)
        cutline.train("captions.csv", "house-style", recipe="fast", set={"comparison.pictures": 0})
        shutil.copytree("house-style", "low-resource")
        yield directory


@pytest.mark.parametrize("page", [page for page in PAGES if any(iter_examples(page))], ids=lambda page: page.name)
def test_the_examples_run(page, example_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "work", symlinks=True))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    namespace = {"__name__": "example"}
    for language, text in iter_examples(page):
        print(f"\n{page.name}: {text}", file=sys.stderr)  # So that a failure shows its example.
        if missing_programs := [
            name for name, marker in PROGRAM_MARKERS.items() if marker in text and not shutil.which(name)
        ]:
            pytest.skip(f"needs {missing_programs[0]}")
        if any(re.search(pattern, text) for pattern in SKIP_PATTERNS.values()):
            check_without_running(language, text)
        elif language == "toml":
            check_settings(text)
        elif language == "python":
            exec(text, namespace)
            for module in find_plugin_modules(page, text):
                Path(f"{module}.py").write_text(text)
                monkeypatch.delitem(sys.modules, module, raising=False)
        elif text.startswith("python -c"):
            exec(shlex.split(text)[2], {})
        elif text.startswith("curl"):
            run_curl(text)
        else:
            assert text.startswith(("cutline ", "python run.py ")), "unknown command: extend SKIP_PATTERNS"
            run_cutline(extract_cutline_arguments(text))


def check_without_running(language, text):
    if language == "python":
        compile(text, "example", "exec")
    elif script := re.match(r"python (benchmarks/\S+)", text):
        source = (ROOT / script[1]).read_text()
        assert not [option for option in re.findall(r"--[a-z-]+", text) if option not in source]
    elif text.startswith("pip"):
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        assert set(",".join(re.findall(r"\[(.*?)\]", text)).split(",")) <= {"", *extras}
    elif arguments := extract_cutline_arguments(text):
        check_arguments(arguments)


def check_settings(text):
    if "datasets" not in tomllib.loads(text):  # A file with `datasets` configures an image generator.
        path = Path(match[1] if (match := re.match(r"# (\S+\.toml)\n", text)) else "example.toml")
        path.write_text(text)
        load_preset(path) if "prompts" in text else recipe.load_recipe(path, {})


def find_plugin_modules(page, code):
    """Return each module that `page` names as `module:Class` for a class defined in `code`."""
    page_text = page.read_text(encoding="utf-8")
    return {
        module for name in re.findall(r"(?m)^class (\w+)", code) for module in re.findall(rf"(\w+):{name}\b", page_text)
    }


def run_cutline(arguments):
    output_path = Path(arguments[arguments.index("--out") + 1]) if "--out" in arguments else None
    if output_path and output_path.exists():  # Consecutive examples often write to the same path.
        shutil.rmtree(output_path) if output_path.is_dir() else output_path.unlink()
    assert main(arguments) == 0
    assert output_path is None or output_path.exists()
    if output_path == Path("drafts.csv"):  # The manual tells the reader to correct these drafts.
        header, *rows = tiny.read_table(output_path)
        for row in rows[2:]:
            row[header.index("caption")] = "A plain square."
        tiny.write_table(output_path, [header, *rows])


def run_curl(line):
    with start_server("photos") as client:
        command = line.replace("127.0.0.1:8400", f"127.0.0.1:{client.wait_for_tasks().port}")
        assert command != line
        command = command.replace("$CUTLINE_TOKEN", TOKEN)
        subprocess.run(
            [*shlex.split(command, comments=True), "--fail-with-body", "--silent", "--noproxy", "*"], check=True
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_inline_commands_parse(page):
    for token in get_inline_tokens(page):
        if token.type == "code_inline" and re.match("cutline [a-z]", token.content):
            with suppress(MissingArgumentError):  # An inline command often omits its arguments.
                check_arguments(extract_cutline_arguments(token.content))


def get_anchors(page):
    page_tokens = parse_page(page)
    headings = [
        page_tokens[index + 1].content for index, token in enumerate(page_tokens) if token.type == "heading_open"
    ]
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def get_links(page):
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in get_inline_tokens(page)]
    return [target.partition("#") for target in targets if target and "://" not in target]


def test_every_link_resolves_to_a_file_and_a_heading():
    broken_links = [
        f"{page.name}: {name}#{anchor}"
        for page in (*PAGES, ROOT / "CHANGELOG.md")
        for name, _, anchor in get_links(page)
        if not (target := page.parent / (name or page.name)).exists() or (anchor and anchor not in get_anchors(target))
    ]
    assert not broken_links


def test_the_readme_lists_every_page():
    assert {ROOT / name for name, _, _ in get_links(PAGES[0])} >= set(PAGES[1:])
