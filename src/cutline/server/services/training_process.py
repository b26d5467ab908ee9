"""The training child process. It writes its status to stdout as JSON lines, and exits when that pipe closes."""

import json
import os
import signal
import sys
import threading
from dataclasses import asdict
from typing import Any

from cutline.errors import CutlineError, format_parameter, use_parameter_formatter
from cutline.progress import TaskStatus, capture_progress
from cutline.server.messages import format_server_option

_REPORT_INTERVAL_SECONDS = 0.25


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The server handles Ctrl-C.
    status_pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Redirect library output to stderr, so that it cannot corrupt the status stream.
    status, finished = TaskStatus("Training"), threading.Event()

    def report_status() -> None:
        try:
            while True:
                is_finished = finished.wait(_REPORT_INTERVAL_SECONDS)
                print(json.dumps(asdict(status)), file=status_pipe, flush=True)
                if is_finished:
                    os._exit(int(status.error is not None))
        finally:
            os._exit(1)  # The pipe closes whenever the server exits, even if it is killed.

    (reporter := threading.Thread(target=report_status, daemon=True)).start()
    try:
        with capture_progress(status), use_parameter_formatter(format_server_option):
            _train(**json.loads(sys.argv[1]))
    except (CutlineError, OSError) as error:
        status.error = str(error)
    finished.set()
    reporter.join()


def _train(data: str, out: str, recipe: str, settings: dict[str, object], options: dict[str, Any]) -> None:
    from cutline.api.train.run import train
    from cutline.runtime.model_directory import CAPTION_TASKS
    from cutline.training.recipe import load_recipe

    if recipe != "auto" and load_recipe(recipe, {})[1].task not in CAPTION_TASKS:
        raise CutlineError(
            f"The recipe {recipe} does not train a caption model. Choose another with {format_parameter('recipe')}."
        )
    train(data, out, recipe=recipe, set=settings, overwrite=True, **options)


if __name__ == "__main__":
    main()
