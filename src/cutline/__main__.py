"""`python -m cutline`."""

import sys

from cutline.cli.main import run_program

sys.exit(run_program())
