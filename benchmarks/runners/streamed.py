"""One run over a directory of Parquet files, from the path to the estimates."""

import re
import time
from pathlib import Path

from timing import print_result, read_job


def read_peak_mebibytes():
    """Linux's high-water mark for this program alone; getrusage would include its parent's."""
    status = Path("/proc/self/status")
    return int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) // 1024 if status.exists() else None


def run_ratefit(files, formula, se):
    import ratefit as rf

    fit = rf.fit(formula, files, exposure="t", se=se)
    spool = getattr(fit.model.require_source("Counting passes").partitions, "spool", None)
    return fit.coef.values(), fit.se.values(), spool and spool.passes


def run_in_memory(files, formula):
    """Only the fit is timed."""
    import polars as pl

    data = pl.read_parquet(files)
    started = time.perf_counter()
    coef, se, _ = run_ratefit(data, formula, "HC0")
    print_result(time.perf_counter() - started, coef, se)


def scan_files(files):
    import polars as pl

    for _ in pl.scan_parquet(files).collect_batches():
        pass
    return [], [], 1


def run_dask_glm(files):
    """It takes no offset, so the log of the exposure is passed to a custom family, as a second outcome."""
    import dask
    import dask.array as da
    import dask.dataframe as dd
    import numpy as np
    import pandas as pd
    from dask_glm.algorithms import newton

    class Poisson:
        @staticmethod
        def gradient(eta, X, y):
            return X.T.dot(np.exp(eta + y[:, 1]) - y[:, 0])

        @staticmethod
        def hessian(eta, X):
            return (np.exp(eta + outcome[:, 1])[:, None] * X).T.dot(X)

    frame = dd.read_parquet(files).persist()
    levels = {name: sorted(frame[name].unique().compute()) for name in frame.columns if name.startswith("f")}

    def encode_columns(part):
        part = part.astype({name: pd.CategoricalDtype(categories) for name, categories in levels.items()})
        return pd.get_dummies(part.assign(t=np.log(part["t"]), one=1), drop_first=True).to_numpy(float)

    blocks = dask.compute(*map(dask.delayed(encode_columns), frame.to_delayed()))
    matrix = da.concatenate([da.from_array(block, chunks=(125_000, -1), name=False) for block in blocks])
    design, outcome = matrix[:, 2:], matrix[:, :2]
    return np.asarray(newton(design, outcome, family=Poisson, tol=1e-6, normalize=False)), [], None


def main():
    job, started = read_job(), time.perf_counter()
    if job["task"] == "memory":
        return run_in_memory(job["files"], job["formula"])
    run_task = {"scan": scan_files, "dask-glm": run_dask_glm}.get(job["task"])
    coef, se, passes = (
        run_task(job["files"]) if run_task else run_ratefit(job["files"], job["formula"], job["task"])
    )
    return print_result(time.perf_counter() - started, coef, se, passes=passes, peak=read_peak_mebibytes())


if __name__ == "__main__":
    main()
