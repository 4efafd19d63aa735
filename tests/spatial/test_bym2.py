"""BYM2 against dense linear algebra, and its inputs and outputs."""

import json
import pickle

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from scipy import optimize, special, stats

import ratefit as rf
from ratefit.cli import main

SIDE = 5
# A lattice with queen contiguity, a separate pair, and an island.
CELLS = [(x, y) for x in range(SIDE) for y in range(SIDE)] + [(7, 0), (7, 1), (7, 4)]
AREAS = [f"a{index:02}" for index in range(len(CELLS))]
ADJACENCY = np.abs(np.array(CELLS)[:, None] - CELLS).max(axis=2) == 1
MAPPING = {area: [AREAS[j] for j in np.flatnonzero(row)] for area, row in zip(AREAS, ADJACENCY, strict=True)}
PAIRS = [(area, other) for area, others in MAPPING.items() for other in others if area < other]


def build_map(properties=lambda index: {"name": AREAS[index], "state": "s"}):
    def build_geometry(x, y):
        return {"type": "Polygon", "coordinates": [[[x, y], [x + 1, y], [x + 1, y + 1], [x, y + 1], [x, y]]]}

    features = [
        {"type": "Feature", "properties": properties(index), "geometry": build_geometry(*cell)}
        for index, cell in enumerate(CELLS)
    ]
    return {"type": "FeatureCollection", "features": features}


def compute_spatial_covariance():
    covariance, laplacian = np.eye(len(CELLS)), np.diag(ADJACENCY.sum(axis=1)) - ADJACENCY
    for span in (slice(0, SIDE**2), slice(SIDE**2, SIDE**2 + 2)):
        inverse = np.linalg.pinv(laplacian[span, span], hermitian=True, rtol=1e-10)
        covariance[span, span] = inverse / stats.gmean(inverse.diagonal())
    return covariance


@pytest.fixture(scope="module")
def data():
    random = np.random.default_rng(3)
    covariance = 0.25 * (0.7 * compute_spatial_covariance() + 0.3 * np.eye(len(CELLS)))
    x, t = random.normal(size=len(CELLS)), random.uniform(10, 40, len(CELLS))
    y = random.poisson(t * np.exp(0.3 * x + random.multivariate_normal(0 * x, covariance)))
    return pl.DataFrame({"area": AREAS, "x": x, "t": t, "y": y})


def fit_areas(data, neighbors=MAPPING, **options):
    return rf.fit("y ~ x + bym2(area)", data, exposure="t", neighbors=neighbors, **options)


@pytest.fixture(scope="module")
def fitted(data):
    return fit_areas(data)


@pytest.fixture(scope="module")
def posterior(data):
    priors = {"Intercept": rf.priors.normal(0, 1), "x": rf.priors.normal(0, 1)}
    priors["spatial_fraction(area)"] = rf.priors.beta(2, 1.5)
    return rf.bayes("y ~ x + bym2(area)", data[1:], exposure="t", neighbors=MAPPING, priors=priors, seed=1)


def approximate_dense(data, coefficients, covariance, rows=slice(None)):
    """Return the Laplace approximation to the log-likelihood, and the mode and covariance of the effects."""
    y, effects, precision = data["y"].to_numpy(), np.zeros(len(covariance)), np.linalg.inv(covariance)
    offset = np.log(data["t"].to_numpy()) + coefficients[0] + coefficients[1] * data["x"].to_numpy()
    indicator = np.eye(len(covariance))[rows]
    for _ in range(12):
        mu = np.exp(offset + effects[rows])
        information = precision + indicator.T * mu @ indicator
        effects += np.linalg.solve(information, (y - mu) @ indicator - precision @ effects)
    value = stats.poisson.logpmf(y, mu).sum() - effects @ precision @ effects / 2
    return value - np.linalg.slogdet(covariance @ information)[1] / 2, effects, np.linalg.inv(information)


@pytest.mark.parametrize("noise_sd", [0, 0.3], ids=["boundary", "interior"])
def test_the_fit_maximizes_the_dense_laplace_approximation(data, noise_sd):
    data = data.with_columns(t=data["t"] * np.random.default_rng(1).lognormal(0, noise_sd, len(CELLS)))
    fitted, spatial = fit_areas(data), compute_spatial_covariance()
    assert (0 < fitted.spatial_fraction["area"] < 1) == (noise_sd > 0)

    def approximate_at(point):
        covariance = point[2] ** 2 * (point[3] * spatial + (1 - point[3]) * np.eye(len(CELLS)))
        return approximate_dense(data, point, covariance)

    bounds = [(None, None), (None, None), (0.01, 2), (0, 1 - 1e-6)]
    optimum = optimize.minimize(lambda point: -approximate_at(point)[0], [0, 0, 0.5, 0.5], bounds=bounds)
    actual = [*fitted.coef.values(), fitted.group_sd["area"], fitted.spatial_fraction["area"]]
    assert actual == pytest.approx(optimum.x, abs=2e-3)
    assert fitted.loglik == pytest.approx(-optimum.fun, abs=1e-4)
    risks = fitted.estimate_area_risks()
    assert np.log(risks["estimate"].to_numpy()) == pytest.approx(approximate_at(optimum.x)[1], abs=2e-3)
    assert fitted.estimate_area_risks(risks["lower"][3])["probability"][3] == pytest.approx(0.975)


def test_the_posterior_matches_importance_sampling(data, posterior):
    """The reference has dense covariances, with the coefficients and effects in one normal vector."""
    random, spatial, count = np.random.default_rng(0), compute_spatial_covariance(), len(CELLS)
    y, t, x = (data[name].to_numpy()[1:] for name in "ytx")
    design = np.column_stack([np.ones(count - 1), x, np.eye(count)[1:]])
    sds, fractions = np.linspace(0.15, 1.1, 20), np.linspace(0, 1, 41)[1::2]
    samples, log_weights, mode = [], [], np.zeros(count + 2)
    for sd in sds:
        for fraction in fractions:
            precision = np.eye(count + 2)
            precision[2:, 2:] = np.linalg.inv(sd**2 * (fraction * spatial + (1 - fraction) * np.eye(count)))
            for _ in range(8):
                mu = t * np.exp(design @ mode)
                information = precision + design.T * mu @ design
                mode = mode + np.linalg.solve(information, (y - mu) @ design - precision @ mode)
            z, root = random.normal(size=(100, count + 2)), np.linalg.cholesky(np.linalg.inv(information))
            points = mode + z @ root.T
            eta = points @ design.T
            values = (y * eta - t * np.exp(eta)).sum(1) + (
                (z**2).sum(1) - (points @ precision * points).sum(1)
            ) / 2
            values += np.log(root.diagonal()).sum() + np.linalg.slogdet(precision)[1] / 2
            log_weights.append(values - sd + stats.beta.logpdf(fraction, 2, 1.5))
            samples.append(np.column_stack([points[:, [0, 1, 2, -1]], np.tile([sd, fraction], (len(z), 1))]))
    weights, samples = special.softmax(np.concatenate(log_weights)), np.vstack(samples)
    names = ["Intercept", "x", "effect(area)[a00]", "effect(area)[a27]", "sd(area)", "spatial_fraction(area)"]
    for name, values in zip(names, samples.T, strict=True):
        mean = weights @ values
        sd = np.sqrt(weights @ (values - mean) ** 2)
        assert posterior.draws[name].mean() == pytest.approx(mean, abs=0.08 * sd), name
        assert posterior.draws[name].std() == pytest.approx(sd, rel=0.07), name
    probability = posterior.estimate_area_risks(1.2)["probability"][0]
    assert probability == pytest.approx(weights @ (samples[:, 2] > np.log(1.2)), abs=0.03)
    assert sum(posterior.draws[f"effect(icar | area)[{area}]"] for area in AREAS[:25]) == pytest.approx(
        0, abs=1e-8
    )


def test_areas_without_rows_or_neighbors_are_named(posterior):
    messages = {finding.code: finding.message for finding in posterior.findings}
    assert "a00" in messages["areas_without_rows"] and "a27" in messages["islands"]
    assert posterior.family == "poisson"
    rate = posterior.predict_rate({"area": "a00", "x": 0.0})["estimate"][0]
    assert np.log(rate) == pytest.approx(
        np.median(posterior.draws["Intercept"] + posterior.draws["effect(area)[a00]"])
    )


class GeoObject:
    __geo_interface__ = build_map()


def write_neighbors(kind, directory):
    path = directory / f"neighbors.{kind}"
    if kind == "gal":
        entries = [f"{area} {len(others)}\n{' '.join(others)}\n" for area, others in MAPPING.items()]
        path.write_text(f"0 {len(AREAS)} map area\n" + "".join(entries))
    elif kind == "geojson":
        path.write_text(json.dumps(build_map()))
    else:
        pl.DataFrame([*PAIRS, ("a27", None)], ["from", "to"], orient="row").write_csv(path)
    return path


@pytest.mark.parametrize("kind", ["gal", "geojson", "csv", "pairs", "columns", "frame", "object", "dict"])
def test_every_form_of_neighbors_gives_the_same_fit(kind, data, fitted, tmp_path):
    columns = dict(zip("ij", zip(*PAIRS, strict=True), strict=True))
    forms = {"pairs": PAIRS, "columns": columns, "frame": pl.DataFrame(columns), "object": GeoObject()}
    neighbors = (
        (forms | {"dict": build_map()}).get(kind)
        if kind in (*forms, "dict")
        else write_neighbors(kind, tmp_path)
    )
    assert fit_areas(data[::-1], neighbors).loglik == pytest.approx(fitted.loglik, abs=1e-6)


def test_numeric_codes_match_text_with_leading_zeros(data, fitted):
    coded = data.with_columns(area=pl.int_range(1001, 1001 + len(AREAS)))
    result = fit_areas(coded[1:], build_map(lambda index: {"fips": f"0{1001 + index}"}))
    assert result.estimate_area_risks()["area"].to_list() == coded["area"].to_list()
    assert result.loglik == pytest.approx(fit_areas(data[1:]).loglik, abs=1e-6)


@pytest.mark.parametrize(
    ("neighbors", "message"),
    [
        (None, "needs neighbors="),
        ({area: others for area, others in MAPPING.items() if others}, "lacks 1 area of area: 'a27'"),
        ([tuple(area.replace("a03", "A03 county") for area in pair) for pair in PAIRS], "'a03'"),
        (dict.fromkeys(AREAS, ()), "No two areas"),
        ({"a00": "a01"}, "must be a list"),
        (ADJACENCY, "pair of areas"),
        (pl.DataFrame({"a": AREAS, "b": AREAS, "c": 1}), "needs 2 columns"),
        (build_map(lambda i: {"p": AREAS[i], "q": AREAS[-i]}), "p, q each match"),
        ({"type": "FeatureCollection", "features": [{"geometry": {"type": "Point"}}]}, "Feature 1 .* Point"),
        (3, "neighbors must be"),
    ],
)
def test_bad_neighbors_are_refused(neighbors, message, data):
    with pytest.raises(rf.RatefitError, match=message):
        fit_areas(data, neighbors)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("n.csv", "a00,a01\na01,a02\n", "Add a header"),
        ("n.gal", "2\na00 1\na01\na01 3\na00\n", "at area 'a01'"),
        ("n.gal", "3\na00 1\na01\na01 1\na00\n", "lists 2"),
        ("n.geojson", "{", "not valid JSON"),
    ],
)
def test_bad_files_are_refused(name, text, message, data, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(rf.RatefitError, match=message):
        fit_areas(data, tmp_path / name)


@pytest.mark.parametrize("name", ["fitted", "posterior"])
def test_a_saved_result_keeps_its_areas(name, request, data, tmp_path):
    result = request.getfixturevalue(name)
    result.save(tmp_path / "result.json")
    for copy in (rf.load(tmp_path / "result.json"), pickle.loads(pickle.dumps(result))):
        assert copy.estimate_area_risks(1.1).equals(result.estimate_area_risks(1.1))
        assert repr(copy) == repr(result)
    attached = rf.load(tmp_path / "result.json").with_data(data[name == "posterior" :])
    assert attached.residuals() == pytest.approx(result.residuals(), abs=1e-4)


def test_the_choropleth_colours_each_feature_by_its_area(fitted):
    geometry = build_map(lambda index: {"name": AREAS[-1 - index] if index else "elsewhere"})
    colours = fitted.plot.choropleth(geometry, "probability", above=1.3).axes[0].collections[0].get_array()
    assert colours.mask[0]
    assert colours[1:].tolist() == pytest.approx(
        fitted.estimate_area_risks(1.3)["probability"][::-1][1:].to_list()
    )
    with pytest.raises(rf.RatefitError, match="No property"):
        fitted.plot.choropleth(build_map(lambda index: {"name": index}))


def test_the_command_line_maps_risks_and_keeps_its_inputs(data, fitted, tmp_path):
    data.write_csv(tmp_path / "data.csv")
    neighbors, plot = str(write_neighbors("geojson", tmp_path)), tmp_path / "map.svg"
    command = [
        "fit",
        str(tmp_path / "data.csv"),
        "y ~ x + bym2(area)",
        "--exposure",
        "t",
        "--neighbors",
        neighbors,
    ]
    estimand = ["--format", "csv", "--estimate", "area-risks", "--map", neighbors, "--plot", str(plot)]
    table = pl.read_csv(CliRunner().invoke(main, [*command, *estimand]).stdout_bytes)
    assert table["estimate"].to_list() == pytest.approx(fitted.estimate_area_risks()["estimate"].to_list())
    assert plot.exists()
    assert CliRunner().invoke(main, [*command, "--save", neighbors]).exit_code
    assert json.loads((tmp_path / "neighbors.geojson").read_text()) == build_map()
