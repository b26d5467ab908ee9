"""Reads jobs as JSON lines and writes one result line for each: python benchmarks/worker.py MODULE:FUNCTION

FUNCTION receives the first job, loads its models, and returns the function that runs a job. Only the latter is timed.
"""

import json
import os
import sys
import time
from pkgutil import resolve_name


def main():
    if len(sys.argv) != 2 or ":" not in sys.argv[1]:
        sys.exit(__doc__)
    results, run = os.fdopen(os.dup(1), "w"), None
    os.dup2(2, 1)  # Keeps the libraries' output out of the results.
    for job in map(json.loads, sys.stdin):
        run = run or resolve_name(sys.argv[1])(job)
        start_time = time.perf_counter()
        result = run(job)
        print(json.dumps({**result, "seconds": time.perf_counter() - start_time}), file=results, flush=True)


if __name__ == "__main__":
    main()
