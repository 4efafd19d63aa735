"""A short run of benchmarks/sbc.py."""

import runpy
from pathlib import Path

import numpy as np
import pytest

SBC = runpy.run_path(str(Path(__file__).resolve().parents[2] / "benchmarks" / "sbc.py"))


@pytest.mark.filterwarnings("ignore::ratefit.RatefitWarning")
@pytest.mark.parametrize("family", ["poisson", "negbin"])
@pytest.mark.parametrize(
    ("design", "sampler", "draws", "replicates"),
    [("SPARSE", "auto", 1000, 50), ("SPARSE", "hmc", 50, 25), ("ORDINARY", "metropolis", 400, 25)],
)
def test_true_values_rank_uniformly(design, family, sampler, draws, replicates):
    p, central = SBC["measure_calibration"](
        SBC[design], family, sampler, draws, replicates, np.random.default_rng(1)
    )
    assert p > 0.005
    assert central == pytest.approx(0.8, abs=3 * np.sqrt(0.16 / (3 * replicates)))


def test_the_defaults_cover_overdispersed_counts():
    assert SBC["measure_coverage"](24, 0.7, 100, np.random.default_rng(2)).mean() >= 0.92
