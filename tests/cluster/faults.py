"""Rescorers that inject a fault into a Ray worker at a known point, without changing any caption."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path


class StallingRescorer:
    """Blocks from image 100 onwards."""

    def score(self, batch):
        time.sleep(600 * (int(batch[0].picture.stem) >= 100))
        return [[0] * len(candidates.texts) for candidates in batch]


class CrashingRescorer:
    """Waits until both nodes are active, then kills the first worker that reaches its fourth batch."""

    call_count = 0

    def score(self, batch):
        if node := os.environ.get("TEST_NODE"):
            self.call_count, marker_directory = self.call_count + 1, Path(node).parent
            Path(node).touch()
            while len(list(marker_directory.glob("node-*"))) < 2:
                time.sleep(0.2)
            with suppress(FileExistsError):
                if self.call_count == 4:
                    (marker_directory / "killed").touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)
        return [[0] * len(candidates.texts) for candidates in batch]
