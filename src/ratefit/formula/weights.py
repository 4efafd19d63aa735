"""The three meanings of a weights column, and the arguments that state a sampling design."""

from dataclasses import replace

from ratefit.arguments import check_choice, check_column
from ratefit.errors import RatefitError
from ratefit.formula.model_frame import ModelFrame
from ratefit.formula.model_spec import ModelSpec

WEIGHT_TYPES = ("frequency", "sampling", "precision")


def with_sampling_design(
    spec: ModelSpec, weight_type: str | None, strata: str | None, subpopulation: str | None, se: str
) -> ModelSpec:
    """Validate the arguments. `strata` or `subpopulation` makes se="auto" mean se="survey"."""
    strata = None if strata is None else check_column("strata", strata)
    subpopulation = None if subpopulation is None else check_column("subpopulation", subpopulation)
    if weight_type is not None:
        weight_type = check_choice("weight_type", weight_type, WEIGHT_TYPES)
        if spec.weights is None:
            raise RatefitError(f"weight_type={weight_type!r} needs weights= to name a column.")
    if strata is not None and se not in ("auto", "survey"):
        raise RatefitError(f'se={se!r} would ignore strata={strata!r}. Use se="survey", or omit strata=.')
    is_survey = se == "survey" or (se == "auto" and (strata, subpopulation) != (None, None))
    if is_survey and weight_type in ("frequency", "precision"):
        raise RatefitError(f'A survey design takes weight_type="sampling", not {weight_type!r}.')
    if is_survey and len(spec.clusters) > 1:
        raise RatefitError("In a survey design, cluster= names one column: the primary sampling unit.")
    if is_survey and spec.weights is not None:
        weight_type = "sampling"
    if weight_type == "sampling" and spec.formula.random:
        raise RatefitError(
            'weight_type="sampling" cannot be combined with random effects, whose estimates depend on '
            f"the scale of the weights. Use cluster={spec.formula.random[0].columns[0]!r} instead."
        )
    return replace(
        spec, weight_type=weight_type, strata=strata, subpopulation=subpopulation, is_survey=is_survey
    )


def has_untyped_weights(frame: ModelFrame) -> bool:
    """Weights that are all 0 or 1 only select rows, so their type makes no difference."""
    return frame.spec.weight_type is None and frame.summary.non_unit_weight_count > 0


def reject_ambiguous_weights(frame: ModelFrame, se: str) -> None:
    """Raise if the default errors depend on the weight type. An explicit `se` fixes the interpretation."""
    if se != "auto":
        return
    if frame.spec.formula.random and has_untyped_weights(frame):
        raise make_weight_type_error(frame.spec, "The model has random intercepts")
    if frame.has_ambiguous_weights:
        raise make_weight_type_error(frame.spec, "The weights are whole numbers")


def make_weight_type_error(spec: ModelSpec, reason: str) -> RatefitError:
    return RatefitError(
        f"{reason}, so the result depends on what weights={spec.weights!r} means. Set weight_type= to "
        '"frequency" if a row stands for that many identical rows, "sampling" for inverse selection '
        'probabilities, or "precision" if the variance of a row is divided by its weight.'
    )
