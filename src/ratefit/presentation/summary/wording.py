"""An estimate with its interval, or a test, in words."""

import math

from ratefit.presentation.journal import NOT_ESTIMABLE, format_interval, format_p_value
from ratefit.presentation.summary.labels import format_interval_name, get_measure_name
from ratefit.presentation.tables import format_number
from ratefit.results.result import Result
lazy from ratefit.results.joint_test import JointTest

# A percentage is hard to read from these ratios upwards, so a multiple is given.
_MIN_MULTIPLE, _MIN_UPPER_MULTIPLE = 2, 10


def describe_change(result: Result, estimate: float, lower: float, upper: float) -> str:
    """Describe a difference in the linear predictor, as in "rate 12.0% higher, 95% CI 3.1% to 21.7%"."""
    if not math.isfinite(estimate):
        return NOT_ESTIMABLE
    is_linear, measure, interval = (
        result.model.is_linear,
        get_measure_name(result),
        format_interval_name(result),
    )
    if not is_linear and (estimate >= math.log(_MIN_MULTIPLE) or upper >= math.log(_MIN_UPPER_MULTIPLE)):
        estimate, lower, upper = (math.exp(min(value, 700)) for value in (estimate, lower, upper))
        text = format_interval(estimate, lower, upper, 10)
        ratio, _, limits = text.removesuffix(")").partition(" (")
        return f"{measure} {ratio} times as high, {interval} {limits}"

    def format_magnitude(value: float) -> str:
        if is_linear:
            return format_number(abs(value), 3)
        percent = abs(100 * math.expm1(value))
        return (f"{percent:.1f}" if percent > 0.95 else format_number(percent, 2)) + "%"

    def format_signed(value: float) -> str:
        return f"{format_magnitude(value)} {'higher' if value >= 0 else 'lower'}"

    prefix = f"{measure} {format_signed(estimate)}, {interval}"
    if lower < 0 < upper:
        return f"{prefix} {format_signed(lower)} to {format_signed(upper)}"
    near, far = sorted((lower, upper), key=abs)
    return f"{prefix} {format_magnitude(near)} to {format_magnitude(far)}"


def describe_test(test: JointTest) -> str:
    if test.distribution is None:
        return "no test, for lack of an estimate or of clusters"
    p = f"p {format_p_value(test.p)}"
    if test.distribution == "posterior":
        return f"{p} (twice the posterior tail probability)"
    df = f"{test.df:.3g}" + ("" if test.denominator_df is None else f" and {test.denominator_df:,.0f}")
    return f"{p} ({test.distribution} {format_number(test.statistic, 3)} on {df} df)"
