"""The JSON structure of format 2, which docs/saving.md documents.

These keys are the stored format, and depend on no class. A block with a `kind` is a tagged union:
add a kind to extend the format. Changing the meaning of a key needs a new version and a migration.
"""

from typing import Literal, NotRequired, TypedDict

FORMAT, VERSION = "ratefit result", 2


class NonFinite(TypedDict):
    number: str  # "inf", "-inf" or "nan"


type Number = float | NonFinite
type Label = str | int | bool | Number


class Array(TypedDict):
    dtype: str
    shape: list[int]
    order: Literal["C", "F"]
    base64: str


class Levels(TypedDict):
    dtype: str
    values: list[Label]


class Finding(TypedDict):
    code: str
    message: str
    remedy: str


class Variable(TypedDict):
    expression: str
    basis_parameters: list[float]
    levels: Levels | None


class Slopes(TypedDict):
    centre: list[float]
    scales: list[float]


class LatentTerm(TypedDict):
    kind: str  # "absorbed", or a key of `latent.LATENT_TERMS`
    name: str
    levels: Levels
    slopes: NotRequired[Slopes]
    neighbors: NotRequired[Array]  # (2, pair_count): indexes into `levels`


class Predictor(TypedDict):
    name: str
    formula: str
    variables: list[Variable]
    centre: Array
    latent_terms: list[LatentTerm]


class Weights(TypedDict):
    column: str
    type: str | None


class SamplingDesign(TypedDict):
    kind: Literal["independent_clusters", "survey"]
    clusters: list[str]
    strata: str | None
    subpopulation: str | None


class Family(TypedDict):
    kind: str
    is_truncated: NotRequired[bool]


class Display(TypedDict):
    focus: str | None
    per: float | None


class Model(TypedDict):
    family: Family
    predictors: list[Predictor]
    exposure: str | None
    weights: Weights | None
    sampling_design: SamplingDesign
    display: NotRequired[Display]
    time: NotRequired[str]
    date_columns: NotRequired[list[str]]


class Column(TypedDict):
    name: str
    typical: Label
    minimum: float | None
    maximum: float | None
    levels: list[Label]


type ChecksumKind = Literal["column_sums", "cross_products", "cluster_sums", "empty_group_sums"]


class Checksum(TypedDict):
    kind: ChecksumKind
    clustering: str | None
    values: Array
    tolerances: Array


class Data(TypedDict):
    row_count: int
    observation_count: NotRequired[int]
    dropped_row_count: int
    events: Number
    exposure: Number
    is_binary_outcome: bool
    columns: list[Column]
    checksums: list[Checksum]


class FitOptions(TypedDict):
    se: str
    lags: int | None
    replicates: int
    seed: int | None
    correlation: Literal["independence", "exchangeable"]
    quadrature: NotRequired[int | None]


class Convergence(TypedDict):
    status: str
    iteration_count: int
    evaluation_count: int
    step_norm: Number
    tolerance: Number


class Coefficients(TypedDict):
    values: Array
    basis: Array | None
    null_space: Array | None
    is_estimable: Array
    aliased_indexes: list[int]
    separated_signatures: Array
    origin: NotRequired[Array]


class Hyperparameter(TypedDict):
    estimate: Number
    variance: Number | None


class LatentEstimate(TypedDict):
    predictor: str
    term: str
    values: Array
    hyperparameters: dict[str, Hyperparameter]
    level_covariance: NotRequired[Array]
    level_covariance_errors: NotRequired[Array]
    error_covariances: NotRequired[Array]


class ConstantDf(TypedDict):
    kind: Literal["constant"]
    value: Number


class PerCoefficientDf(TypedDict):
    kind: Literal["per_coefficient"]
    values: Array
    column_means: Array


class MomentDf(TypedDict):
    kind: Literal["moments"]
    working_covariance: Array
    directions: Array
    factor: Array
    remainder: Array | None
    components: Array
    minimum: Number
    maximum: Number
    multiplier: Number


class JointCovariance(TypedDict):
    matrix: Array
    degrees_of_freedom: ConstantDf | MomentDf
    overlap: Number | None


class SparseMatrix(TypedDict):
    diagonal: Array
    rows: Array
    columns: Array
    values: Array


class ConditionalDiagonal(TypedDict):
    kind: Literal["conditional_diagonal"]
    variances: Array
    elimination_coefficients: Array
    components: Array
    joint: NotRequired[JointCovariance]
    information: NotRequired[SparseMatrix]


class DenseCovariance(TypedDict):
    kind: Literal["dense"]
    description: str
    matrix: Array
    degrees_of_freedom: ConstantDf | MomentDf | PerCoefficientDf
    latent: ConditionalDiagonal | None


class FitStatistics(TypedDict):
    log_likelihood: Number
    deviance: Number
    null_log_likelihood: Number
    null_deviance: Number
    dispersion: Number
    parameter_count: Number
    residual_df: Number
    variance_inflation: Number
    variance_inflation_slope: Number
    weighted_dispersion: NotRequired[Number]


class Curve(TypedDict):
    name: str
    smoothing_parameters: Array
    edf: Number
    test_directions: Array
    test_rank: int
    line_count: int


class SerialModel(TypedDict):
    correlations: Array
    own_variances: Array
    shared_variances: Array
    noise_scale: Number
    duration: Number
    step: Number
    series_columns: list[str]


class Fit(TypedDict):
    kind: Literal["fit"]
    options: FitOptions
    coefficients: Coefficients
    hyperparameters: dict[str, Hyperparameter]
    latent_terms: list[LatentEstimate]
    covariance: DenseCovariance
    statistics: FitStatistics
    serial: NotRequired[SerialModel]
    node_count: NotRequired[int]
    convergence: NotRequired[Convergence | None]
    curves: NotRequired[list[Curve]]
    curve_test_covariance: NotRequired[Array | None]


class NormalPrior(TypedDict):
    kind: Literal["normal"]
    mean: float
    sd: float
    centered: bool
    is_rate: bool


class StudentTPrior(TypedDict):
    kind: Literal["student_t"]
    df: float
    mean: float
    scale: float
    centered: bool


class MultivariateNormalPrior(TypedDict):
    kind: Literal["mvnormal"]
    mean: list[float]
    covariance: list[list[float]]
    centered: bool


class ExponentialPrior(TypedDict):
    kind: Literal["exponential"]
    mean: float


class BetaPrior(TypedDict):
    kind: Literal["beta"]
    a: float
    b: float


class LKJPrior(TypedDict):
    kind: Literal["lkj"]
    eta: float


type PriorDistribution = (
    NormalPrior | StudentTPrior | MultivariateNormalPrior | ExponentialPrior | BetaPrior | LKJPrior
)


class Prior(TypedDict):
    parameters: list[str]
    distribution: PriorDistribution
    is_default: bool


class PosteriorOptions(TypedDict):
    sampler: str
    chains: int
    draws: int
    warmup: int | None
    seed: int


class ParameterBlock(TypedDict):
    name: str
    transform: Literal["identity", "log", "logit", "partial_atanh"]
    draws: Array
    warmup: Array | None


class Sampler(TypedDict):
    name: str
    acceptance: Array
    is_divergent: Array | None
    importance_efficiency: Number | None
    pareto_k: Number | None
    findings: list[Finding]


class Diagnostics(TypedDict):
    blocks: list[str]
    indexes: list[int]
    rhat: Array
    ess_bulk: Array
    ess_tail: Array


class PredictiveChecks(TypedDict):
    observed: Array
    simulated: Array


class Posterior(TypedDict):
    kind: Literal["posterior"]
    options: PosteriorOptions
    priors: list[Prior]
    column_means: Array
    parameters: list[ParameterBlock]
    sampler: Sampler
    diagnostics: Diagnostics | None
    likelihood_approximations: Array
    predictive_checks: PredictiveChecks
    curves: NotRequired[list[Curve]]


class OverallRatio(TypedDict):
    variable: str
    term: str
    comparison: str
    values: list[Number]  # estimate, lower, upper, p


class Result(TypedDict):
    overall_ratios: NotRequired[list[OverallRatio]]
    focus_limits: NotRequired[Array]
    level: float
    model: Model
    data: Data
    inference: Fit | Posterior
    findings: list[Finding]


MEAN_PREDICTOR = "mean"
COEFFICIENT_BLOCK = f"coefficients({MEAN_PREDICTOR})"


def format_effects_name(term: str) -> str:
    return f"effects({term})"


class UnknownKindError(LookupError):
    """A block has a kind, or a model has a part, that a later release added."""


def check_kind(kind: str, *supported: str) -> None:
    if kind not in supported:
        raise UnknownKindError(kind)
