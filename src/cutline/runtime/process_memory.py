"""Returns memory that the process has freed to the operating system."""

import ctypes
import sys


def trim_heap() -> None:
    """Release the free pages of glibc's arenas. By itself, it keeps all that lie below a live allocation."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(ctypes.c_size_t(0))
