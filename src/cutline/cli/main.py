"""The entry point: runs a command, and converts exceptions to a message and an exit status."""

import gc
import io
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence

from cyclopts import CycloptsError

from cutline.cli.app import app
from cutline.errors import CutlineError, use_flag_names
from cutline.progress import console, log_info, log_to_console, logger

_INTERRUPT_MESSAGE = "Interrupted. Run the same command to finish."
_INTERRUPT_GRACE_SECONDS = 1.2


def run_program() -> int:
    """Run `main` as the whole process, with a watchdog thread that exits on Ctrl-C even during a native call."""
    gc.set_threshold(20_000)  # At a threshold of 700, garbage collection is a quarter of torch's import time.
    signal_reader, signal_writer = socket.socketpair()
    signal_writer.setblocking(False)
    signal.set_wakeup_fd(signal_writer.detach(), warn_on_full_buffer=False)
    main_returned = threading.Event()

    def exit_on_interrupt() -> None:
        while signal_reader.recv(1) != bytes([signal.SIGINT]):
            pass
        time.sleep(_INTERRUPT_GRACE_SECONDS)
        if not main_returned.is_set():
            console.show_cursor()
            log_info(_INTERRUPT_MESSAGE)
        os._exit(130)  # All of Cutline's writes are crash-safe.

    def handle_unraisable(event: sys.UnraisableHookArgs) -> None:
        if event.exc_type is not KeyboardInterrupt:  # The watchdog handles an interrupt raised in a finalizer.
            sys.__unraisablehook__(event)

    sys.unraisablehook = handle_unraisable
    threading.Thread(target=exit_on_interrupt, daemon=True).start()
    try:
        return main()
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # From here on, Ctrl-C ends the process at once.
        main_returned.set()
        # torch imports Triton to export or train, and it reports frozen objects as leaks. If its import was
        # interrupted, only its submodules are listed.
        if not any(name.startswith("triton") for name in list(sys.modules)):
            gc.freeze()  # Skips garbage collection at exit.


@log_to_console()
@use_flag_names()
def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        status = app(arguments, exit_on_error=False)
        sys.stdout.flush()
    except CycloptsError:  # cyclopts has already printed the error.
        return 2
    except CutlineError as error:
        logger.error("Error: %s", error)
        return 2
    except KeyboardInterrupt:
        log_info(_INTERRUPT_MESSAGE)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        logger.error("Error: %s", error)
        return 2
    return int(status or 0)
