"""The separated rows themselves, against the linear program of their definition."""

import numpy as np
import polars as pl
import pytest
from brute_force import build_indicators, build_matrix, find_separated_rows

import ratefit as rf
from ratefit.data.partitions import InMemoryPartitions
from ratefit.formula.design_spec import learn_design
from ratefit.formula.model_frame import build_model_frame
from ratefit.formula.model_spec import ModelSpec
from ratefit.formula.terms import read_formula
from ratefit.model.encoding import encode_frame
from ratefit.model.identification import identify_parameters
from ratefit.model.problem import Problem


def identify_model(formula, data, partition_count=1):
    """Return the identification and the mask of the rows that it deactivates."""
    frame = build_model_frame(ModelSpec(read_formula(formula)), data)
    design_spec = learn_design(frame)
    encoder, partitions = encode_frame(frame, design_spec)
    parts = [
        part.select_rows(indexes)
        for part in partitions.parts
        for indexes in np.array_split(np.arange(part.row_count), partition_count)
    ]
    level_counts = tuple(len(levels) for levels in design_spec.groups)
    problem = Problem(InMemoryPartitions(parts), len(data), len(design_spec.names), level_counts)
    identification = identify_parameters(problem, encoder.centre)
    return identification, np.concatenate([~p.is_active for p in identification.problem.partitions.parts])


def simulate_table(seed, row_count, level_counts, mean):
    """Simulate sparse counts, with events in every level so that no separation is trivial."""
    rng = np.random.default_rng(seed)
    factors = {f"g{k}": rng.integers(count, size=row_count) for k, count in enumerate(level_counts)}
    x, u = rng.normal(size=row_count), rng.integers(-1, 2, row_count) * (rng.random(row_count) < 0.2)
    data = pl.DataFrame({"y": rng.poisson(mean, row_count), "x": x, "u": u, **factors})
    return data.filter(*(pl.col("y").sum().over(name) > 0 for name in factors)), list(factors)


def assert_rows_match(data, covariates, factors, partition_count=1):
    design = np.column_stack(
        [build_matrix(data, *covariates), *(build_indicators(data[name]) for name in factors)]
    )
    expected = find_separated_rows(design, data["y"])
    formula = f"y ~ {' + '.join(covariates) or 1} | {' + '.join(factors)}"
    assert (identify_model(formula, data, partition_count)[1] == expected).all()
    fit = rf.fit(formula, data, se="model")
    assert fit.residual_df == (~expected).sum() - np.linalg.matrix_rank(design[~expected])
    return expected.sum()


@pytest.mark.parametrize("covariates", [(), ("u",), ("x", "u")])
@pytest.mark.parametrize("level_counts", [(14, 12), (14, 12, 10), (12, 10, 8, 8), (9, 8, 8, 7, 6)])
@pytest.mark.parametrize("max_classes", [0, 1000], ids=["dense", "sparse"])
def test_absorbed_factors_match_the_linear_program(covariates, level_counts, max_classes, monkeypatch):
    monkeypatch.setattr("ratefit.model.separation._MAX_CHEAP_CLASSES", max_classes)
    separated_counts = []
    for seed in range(12):
        data, factors = simulate_table(seed, 50, level_counts, 0.45)
        separated_counts.append(assert_rows_match(data, covariates, factors, 1 + seed % 3))
    assert any(separated_counts)


@pytest.mark.parametrize("covariates", [(), ("x", "u")])
def test_large_sparse_tables_match_the_linear_program(covariates):
    data, factors = simulate_table(0, 1200, (400, 350, 300), 0.45)
    assert assert_rows_match(data, covariates, factors) > 100


@pytest.mark.parametrize("max_classes", [0, 1000], ids=["dense", "sparse"])
def test_three_way_separation_is_found_with_the_iterative_solver(max_classes, monkeypatch):
    """Each pair of factors is connected, and the effects 1[a] + 1[b] - 1[c] still lower one row."""
    monkeypatch.setattr("ratefit.model.separation._MAX_CHEAP_CLASSES", max_classes)
    rng = np.random.default_rng(0)
    a, b, c = rng.integers(700, size=(3, 12_000))
    extra = pl.DataFrame({"a": [700, 0, 0], "b": [0, 700, 0], "c": [700, 700, 700], "y": [1, 1, 0]})
    data = pl.concat([pl.DataFrame({"a": a, "b": b, "c": c, "y": rng.poisson(2, len(a))}), extra])
    identification, is_separated = identify_model("y ~ 1 | a + b + c", data)
    assert not identification.initial_hessian.block.is_direct
    assert np.flatnonzero(is_separated).tolist() == [len(data) - 1]


@pytest.mark.parametrize("terms", ["x + factor(id)", "x * factor(id)", "factor(id) + factor(pair) + x"])
def test_many_empty_levels_match_the_linear_program(terms):
    rng = np.random.default_rng(0)
    ids, x, y = np.arange(600) // 3, rng.normal(size=600), rng.poisson(0.4, 600)
    slopes = build_indicators(ids) * x[:, None] if "*" in terms else x
    design = np.column_stack([build_indicators(ids), slopes])
    expected = find_separated_rows(design, y)
    data = pl.DataFrame({"y": y, "x": x, "id": ids, "pair": ids // 2})
    identification, is_separated = identify_model(f"y ~ {terms}", data)
    assert (is_separated == expected).all()
    assert identification.problem.column_count == np.linalg.matrix_rank(design[~expected])
