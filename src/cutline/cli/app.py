"""The cyclopts `App`. Each command calls the API function of the same name and returns the exit status."""

from collections.abc import Callable

from cyclopts import App, Parameter

import cutline
from cutline.cli.caption import caption
from cutline.cli.evaluate import evaluate
from cutline.cli.explain import explain
from cutline.cli.inspect import inspect
from cutline.cli.score import score
from cutline.cli.search import search
from cutline.cli.serve import serve
from cutline.cli.train import train

app = App(
    "cutline",
    "Caption, search and explain images, and train models on a collection's own vocabulary.",
    version=cutline.__version__,
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
_COMMANDS: list[Callable[..., int]] = [caption, train, evaluate, score, inspect, search, explain, serve]
for index, command in enumerate(_COMMANDS, 1):
    app.command(command, sort_key=index)
app.command(
    "cutline.cli.completion:completion", name="--completion", help="Print tab completion for bash, zsh or fish."
)
