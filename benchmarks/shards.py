"""The peak memory and CPU time of `caption` over one shard, by its number of samples.

    python benchmarks/shards.py [--counts 1000 100000] [--formats tar parquet]

The backend only hashes each image, so only Cutline's overhead is measured. Each command runs in a process of its own.
An archive is written to a caption file, and a Parquet file of one row group to a new shard.
"""

import argparse
import io
import os
import random
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

IMAGE_BYTES = 4096
MEASUREMENT_SCRIPT = """
import os, sys
from cutline.backends import base, registry
from cutline.cli.main import main
from cutline.generation.config import Candidate

class HashBackend(base.CaptionBackend):
    fingerprint = "hash"

    def generate(self, requests, config):
        for image, *_ in requests:
            key = image.compute_content_key()
            yield base.BackendResult(key, [Candidate(f"An image whose content has the hash {key}.", -0.5)])

registry.BACKENDS["hash"] = "__main__:HashBackend"
status = main(sys.argv[1:])
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(f"{int(peak.split()[1]) / 1024:.0f} MiB, {sum(os.times()[:2]):.1f} CPU seconds")
sys.exit(status)
"""


def write_shard(path, count):
    keys, generator = [f"{number:09}" for number in range(count)], random.Random(0)
    if path.suffix == ".parquet":
        import pyarrow.parquet

        table = pyarrow.table({"key": keys, "jpg": [generator.randbytes(IMAGE_BYTES) for _ in keys]})
        pyarrow.parquet.write_table(table, path, row_group_size=count)
        return
    with tarfile.open(path, "w", stream=True) as archive:
        for key in keys:
            header = tarfile.TarInfo(f"{key}.jpg")
            header.size = IMAGE_BYTES
            archive.addfile(header, io.BytesIO(generator.randbytes(IMAGE_BYTES)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[1000, 100_000])
    parser.add_argument("--formats", nargs="+", default=["tar", "parquet"])
    arguments = parser.parse_args()
    for suffix in arguments.formats:
        for count in arguments.counts:
            with tempfile.TemporaryDirectory() as directory:
                write_shard(shard := Path(directory, f"shard.{suffix}"), count)
                out = Path(directory, "out.jsonl" if suffix == "tar" else "out")
                command = [sys.executable, "-c", MEASUREMENT_SCRIPT, "caption", shard, "--out", out]
                command += ["--model", "hash:", "--preset", "brief", "--device", "cpu", "--batch-size", "256"]
                environment = os.environ | {"CUTLINE_HOME": directory, "CUTLINE_CACHE": directory}
                for label in ("first run", "resumed")[: 1 + (suffix == "tar")]:
                    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
                    print(f"{suffix}, {count:,} samples, {label}: {result.stdout.strip()}", flush=True)


if __name__ == "__main__":
    main()
