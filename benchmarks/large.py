"""Fit Parquet files that are streamed, and report the time, peak memory and number of passes.

    python benchmarks/large.py [--millions 28 100] [--peers PYTHON]

The files (6 factors, 3 numeric; 3.5 GB for 100 million rows) are written to a temporary directory.
dask-glm is timed beside ratefit on the first files, if the Python given as --peers has it.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from speed import RUNNERS, run_json_command
from workloads import SIX_FACTORS, build_formula, simulate_counts

import ratefit as rf

FILE_ROWS = 1_000_000
MAX_LOADED_MILLIONS = 30


def run_task(program, task, directory):
    job = {"task": task, "files": str(directory / "*.parquet"), "formula": build_formula(3, 6)}
    return run_json_command([program, RUNNERS / "streamed.py", json.dumps(job)])


def write_files(directory, file_count):
    for number in range(len(list(directory.iterdir())), file_count):
        simulate_counts(FILE_ROWS, 3, SIX_FACTORS, seed=number).write_parquet(
            directory / f"part{number:04}.parquet"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--millions", type=int, nargs="*", default=[28])
    parser.add_argument("--peers", help="a Python with dask-glm")
    parser.add_argument("--peer-millions", type=int, default=5)
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if options.peers:
            write_files(directory, options.peer_millions)
            ratefit_result, peer_result = (
                run_task(sys.executable, "HC0", directory),
                run_task(options.peers, "dask-glm", directory),
            )
            max_difference = np.abs(
                np.sort(ratefit_result["coef"]) - np.sort(peer_result["coef"])
            ).max() / min(ratefit_result["se"])
            print(
                f"{options.peer_millions} million rows: ratefit {ratefit_result['seconds']:.2f} s "
                "with HC0 errors, "
                f"dask-glm {peer_result['seconds']:.1f} s without any: "
                f"{peer_result['seconds'] / ratefit_result['seconds']:.1f} times. "
                f"The coefficients differ by at most {max_difference:.2g} standard errors.\n"
            )
        for millions in sorted(options.millions):
            write_files(directory, millions)
            scan = run_task(sys.executable, "scan", directory)["seconds"]
            if millions <= MAX_LOADED_MILLIONS:
                seconds = round(run_task(sys.executable, "memory", directory)["seconds"], 1)
                rows.append({"million rows": millions, "errors": "HC0, in memory", "seconds": seconds})
            for kind in ("HC0", "auto"):
                result = run_task(sys.executable, kind, directory)
                row = {"million rows": millions, "errors": kind, "seconds": round(result["seconds"], 1)}
                rows.append(
                    row
                    | {"peak MiB": result["peak"], "passes": result["passes"], "bare scan": round(scan, 1)}
                )
    print(rf.render(pl.DataFrame(rows), "markdown"))


if __name__ == "__main__":
    main()
