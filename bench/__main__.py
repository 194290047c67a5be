"""Run the benchmarks and write the report. Other arguments go to pytest."""

import argparse
import os
import sys
from pathlib import Path

import pytest

from bench.conftest import add_options

parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__, allow_abbrev=False)
add_options(parser.add_argument)
parser.parse_known_args()

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
sys.exit(pytest.main([str(Path(__file__).parent), "-q", "--benchmark-quiet", *sys.argv[1:]]))
