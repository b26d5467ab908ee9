"""OpenMP thread management for programs that call a PyTorch model from several threads."""

import ctypes
import sys

_OMP_PAUSE_SOFT = 1


def release_threads() -> None:
    """Release the calling thread's OpenMP thread pool.

    GNU OpenMP keeps a pool for each calling thread. With two pools it stops spin-waiting, which halves decoding speed.
    """
    if sys.platform == "linux" and (pause_resources := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause_resources(_OMP_PAUSE_SOFT)
