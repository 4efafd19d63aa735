"""Person-time tables and standardised rates."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from ratefit.api.warn import warn_findings
from ratefit.arguments import check_choice, check_column, check_columns, check_positive, check_probability
from ratefit.data.event_table import read_event_table
from ratefit.data.frames import to_frame
from ratefit.epidemiology.bands import LAST_BAND_CHOICES
from ratefit.epidemiology.direct import compute_standard_weights, compute_standardized_rates
from ratefit.epidemiology.follow_up import Timing
from ratefit.epidemiology.indirect import compute_expected_counts, compute_standardized_ratios
from ratefit.epidemiology.inflation import POISSON_SE_CHOICES
from ratefit.epidemiology.populations import POPULATIONS, pool_population
from ratefit.epidemiology.records import check_names, format_variance_name, to_counts, to_event_rows
from ratefit.epidemiology.scales import check_edges
from ratefit.epidemiology.splitting import VARIANCE_COLUMN, tabulate_follow_up
from ratefit.epidemiology.strata import Strata
from ratefit.errors import RatefitError
from ratefit.findings import Finding


def person_time(
    data: Any,
    *,
    event: str,
    duration: str | None = None,
    entry: str | None = None,
    exit: str | None = None,
    birth: str | None = None,
    scales: Mapping[str, Iterable[float]] | None = None,
    by: str | Sequence[str] | None = None,
    time_varying: Mapping[str, str] | None = None,
    date_order: str | None = None,
) -> pl.DataFrame:
    """Split follow-up into bands, and total `events` and `exposure` by band and by the `by` columns.

    An event on an edge belongs to the band that ends there. A date may be a decimal year, such as 1995.5.

    Args:
        data: A frame, a dict of columns, or a path or glob.
        event: The column that is 1 if follow-up ends in the event.
        duration: The column of follow-up time, in place of `entry` and `exit`.
        entry: The column of dates on which follow-up starts. Exposure is then in years.
        exit: The column of dates on which it ends.
        birth: The column of birth dates.
        scales: The lower edges of each time scale's bands, the last of which is open. A scale is a column of
            values at entry, or "since_entry"; dates also give "period" and, with `birth`, "age".
        by: The columns that define the groups to report.
        time_varying: {"treated": "treated_on"} adds a column `treated` that switches from 0 to 1 at each
            person's date in `treated_on`, or never if that is missing. With `duration`, it holds the time
            from entry. The scale "since_treated" starts at the switch.
        date_order: "day-first" or "month-first", for dates such as 01/02/2003.

    Returns:
        A row for each cell with follow-up. Its column `events_variance` tells later calls that the cells are
        sums over independent people.

    Raises:
        RatefitError: If a column is absent or invalid, a date is ambiguous, or the arguments conflict.
    """
    timing, by = Timing(duration, entry, exit, birth), check_columns("by", by)
    if not isinstance(scales := {} if scales is None else scales, Mapping):
        raise RatefitError("scales= maps each time scale to its edges, as in {'age': [0, 60, 70]}.")
    edges = {check_column("scales", name): check_edges(name, given) for name, given in scales.items()}
    if not isinstance(switches := {} if time_varying is None else time_varying, Mapping):
        raise RatefitError(
            "time_varying= maps each new column to its dates, as in {'treated': 'treated_on'}."
        )
    switches = {check_column("time_varying", k): check_column("time_varying", v) for k, v in switches.items()}
    check_names([*edges, *switches, *by, "events", "exposure", VARIANCE_COLUMN])
    required, optional = timing.list_columns(edges, switches)
    columns = [check_column("event", event), *required, *by]
    frame, findings = read_event_table(
        data, columns, events=event, exposure=duration, optional=optional, labels=by
    )
    table, table_findings = tabulate_follow_up(
        frame, timing.read_follow_up(frame, edges, switches, date_order), event, by
    )
    return warn_findings(table, [*findings, *table_findings])


def standardize(
    data: Any,
    *,
    events: str,
    exposure: str,
    strata: str | Sequence[str],
    standard: Any,
    by: str | Sequence[str] | None = None,
    per: float = 1,
    versus: object = None,
    se: str = "auto",
    last_band: str | None = None,
    level: float = 0.95,
) -> pl.DataFrame:
    """Directly standardised rates for each `by` group, with Fay-Feuer gamma limits.

    Args:
        data: A frame, a dict of columns, or a path or glob.
        events: The column of counts.
        exposure: The column of time or size at risk.
        strata: The columns that define a stratum, such as age band and sex.
        standard: "who", "european", "us2000", "segi", a mapping from stratum to weight, or a table or file
            with the `strata` columns and `weight`.
        by: The columns that define the groups to report.
        per: The unit of exposure for rates, such as 1000.
        versus: A level of the first `by` column. It adds each group's `ratio` to that level, with
            `ratio_lower` and `ratio_upper`.
        se: As for `smr`.
        last_band: "open" or "closed", for bands that are given by their lower edges.
        level: The level of the limits.

    Returns:
        A row for each group.

    Raises:
        RatefitError: If a column is absent or invalid, or the strata do not match those of `standard`.
    """
    per, level = check_positive("per", per), check_probability("level", level)
    by, events = check_columns("by", by), check_column("events", events)
    se, last_band = check_choice("se", se, POISSON_SE_CHOICES), _check_last_band(last_band)
    ratios = () if versus is None else ("ratio", "ratio_lower", "ratio_upper")
    check_names([*by, "rate", "lower", "upper", *ratios])
    frame, stratification, findings = _read_stratified(data, events, exposure, strata, by)
    rows = to_event_rows(frame, events, exposure)
    weights, standard_findings = compute_standard_weights(standard, stratification, rows, last_band)
    table, table_findings = compute_standardized_rates(
        frame, rows, by, stratification, per * weights, versus, se, level
    )
    return warn_findings(table, findings + standard_findings + table_findings)


def smr(
    data: Any,
    *,
    events: str,
    exposure: str | None = None,
    strata: str | Sequence[str] | None = None,
    reference: Any = None,
    expected: str | None = None,
    by: str | Sequence[str] | None = None,
    per: float = 1,
    se: str = "auto",
    last_band: str | None = None,
    level: float = 0.95,
) -> pl.DataFrame:
    """Observed and expected events for each `by` group, and their ratio, with limits.

    Args:
        data: A frame, a dict of columns, or a path or glob.
        events: The column of counts.
        exposure: The column of time or size at risk.
        strata: The columns that define a stratum, such as age band and sex.
        reference: A mapping from stratum to rate; a table or file with the `strata` columns and either `rate`
            or events and exposure; or "internal", for the rates of all the data.
        expected: A column of expected counts, in place of `exposure`, `strata` and `reference`.
        by: The columns that define the groups to report.
        per: The unit of exposure of the reference rates.
        se: "model" gives Poisson limits, and "auto" widens them for overdispersion between the rows of one
            stratum and group.
        last_band: "open" or "closed", for bands that are given by their lower edges.
        level: The level of the limits.

    Returns:
        A row for each group.

    Raises:
        RatefitError: If a column is absent or invalid, or the strata do not match those of `reference`.
    """
    per, level = check_positive("per", per), check_probability("level", level)
    by, events = check_columns("by", by), check_column("events", events)
    se, last_band = check_choice("se", se, POISSON_SE_CHOICES), _check_last_band(last_band)
    check_names([*by, "observed", "expected", "smr", "lower", "upper"])
    if expected is not None:
        if per != 1 or any(value is not None for value in (exposure, strata, reference, last_band)):
            raise RatefitError("expected= replaces exposure=, strata=, reference=, per= and last_band=.")
        frame, findings = _read_rows(data, events, check_column("expected", expected), by)
        rows = to_event_rows(frame, events, expected)
        stratification, counts = Strata((), np.zeros(frame.height, np.int64), [()]), rows.exposure
    elif exposure is None or strata is None or reference is None:
        raise RatefitError("Give exposure=, strata= and reference=, or a column of counts as expected=.")
    else:
        frame, stratification, findings = _read_stratified(data, events, exposure, strata, by)
        counts, reference_findings = compute_expected_counts(
            frame, events, exposure, stratification, reference, per, last_band
        )
        rows, findings = to_event_rows(frame, events, exposure), findings + reference_findings
    table, table_findings = compute_standardized_ratios(frame, rows, by, stratification, counts, se, level)
    return warn_findings(table, findings + table_findings)


def expected_counts(
    data: Any,
    *,
    exposure: str,
    strata: str | Sequence[str],
    reference: Any,
    events: str | None = None,
    per: float = 1,
    last_band: str | None = None,
) -> pl.Series:
    """The column `expected`: each row's events at the reference rates, which are given as for `smr`.

    A model with this column as its exposure is a model of the SMR.

    Args:
        data: A frame, a dict of columns, or a path or glob.
        exposure: The column of time or size at risk.
        strata: The columns that define a stratum, such as age band and sex.
        reference: As for `smr`.
        events: The column of counts, for `reference="internal"`.
        per: The unit of exposure of the reference rates.
        last_band: "open" or "closed", for bands that are given by their lower edges.

    Returns:
        A series with a value for each row.

    Raises:
        RatefitError: If a column is absent or invalid, or the strata do not match those of `reference`.
    """
    per, last_band, names = (
        check_positive("per", per),
        _check_last_band(last_band),
        check_columns("strata", strata),
    )
    # Every row is kept, so that the result lines up with the data.
    frame = to_frame(data, [*check_columns("events", events), check_column("exposure", exposure), *names])
    expected, findings = compute_expected_counts(
        frame, events, exposure, Strata.from_frame(frame, names), reference, per, last_band
    )
    return warn_findings(pl.DataFrame({"expected": expected}), findings).to_series()


def standard_population(name: str, edges: Iterable[float] | None = None) -> pl.DataFrame:
    """A standard population's age distribution.

    Args:
        name: "who", "european", "us2000" or "segi".
        edges: Lower edges of wider bands to pool it into, the last of them open.

    Returns:
        The columns `age`, each band's lower edge, and `weight`.

    Raises:
        RatefitError: If `name` is unknown, or `edges` splits one of its bands.
    """
    name = check_choice("name", name, POPULATIONS)
    lower = check_edges("age", POPULATIONS[name][0] if edges is None else edges)
    return pl.DataFrame(
        {"age": to_counts(lower), "weight": pool_population(name, [*lower], [*lower[1:], math.inf])}
    )


def _check_last_band(last_band: str | None) -> str | None:
    return None if last_band is None else check_choice("last_band", last_band, LAST_BAND_CHOICES)


def _read_stratified(
    data: Any, events: str, exposure: str, strata: str | Sequence[str], by: Sequence[str]
) -> tuple[pl.DataFrame, Strata, list[Finding]]:
    names = check_columns("strata", strata)
    frame, findings = _read_rows(data, events, check_column("exposure", exposure), [*by, *names])
    return frame, Strata.from_frame(frame, names), findings


def _read_rows(
    data: Any, events: str, exposure: str, labels: Sequence[str]
) -> tuple[pl.DataFrame, list[Finding]]:
    roles = {"events": events, "exposure": exposure, "optional": [format_variance_name(events)]}
    return read_event_table(data, [events, exposure, *labels], labels=labels, **roles)
