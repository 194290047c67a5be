"""Run the benchmarks and write the report. Other arguments go to pytest."""

import argparse
import json
import os
import sys
from pathlib import Path

import pytest

from bench.conftest import add_options
from bench.report import write_report

parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__, allow_abbrev=False)
parser.add_argument("--output", type=Path, default=Path("output/bench"), help="report folder")
own, for_pytest = parser.parse_known_args(
    [one for one in sys.argv[1:] if one not in ("-h", "--help")]
)
add_options(parser.add_argument)
parser.parse_known_args()

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
own.output.mkdir(parents=True, exist_ok=True)
results = own.output / "results.json"
results.unlink(missing_ok=True)
fixed = [str(Path(__file__).parent), "-q", "--benchmark-quiet", f"--benchmark-json={results}"]
status = pytest.main([*fixed, *for_pytest])
if results.exists() and results.stat().st_size:
    print(f"Wrote {write_report(json.loads(results.read_text()), own.output)}")
sys.exit(status)
