"""The command line of a benchmark that consists of named parts."""

import argparse
import os
from pathlib import Path


def run_parts(description, parts, **option_types):
    """Run the functions in `parts` that the command line names, or all of them, in the work directory."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda name: Path(name).resolve())
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*")
    for name, option_type in option_types.items():
        parser.add_argument(f"--{name}", type=option_type)
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    arguments.work.mkdir(parents=True, exist_ok=True)
    os.chdir(arguments.work)
    for name in arguments.parts or parts:
        parts[name](arguments)
        print()


def print_row(label, result):
    print(f"| {label} | {result} |", flush=True)
