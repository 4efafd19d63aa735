import io
from collections import Counter

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from scipy import stats

import ratefit as rf
from ratefit.cli import main

DATES = {"entry": "start", "exit": "end", "birth": "born", "event": "died"}
SWITCH = {"treated": "treated_on"}


def simulate_quarters(seed, count=150):
    """Times in whole quarters, so that many switches fall on an entry, an exit or an edge."""
    random = np.random.default_rng(seed)
    start = 4 * 1995 + random.integers(40, size=count)
    columns = {
        "born": start - random.integers(160, 280, count),
        "start": start,
        "end": start + random.integers(1, 30, count),
        "treated_on": np.where(random.random(count) < 0.3, np.nan, start + random.integers(-5, 25, count)),
    }
    return pl.DataFrame(
        {name: x / 4 for name, x in columns.items()} | {"died": random.integers(2, size=count)}
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_duration", [False, True])
def test_switches_match_a_count_of_each_quarter(seed, is_duration):
    data, scales = simulate_quarters(seed), {"age": [0, 50, 60], "since_treated": [0, 1, 3]}
    events, exposure = Counter(), Counter()
    for born, start, end, switch, died in data.rows():
        for time in np.arange(start, end, 0.25):
            values = time - born, np.fmax(time - switch, 0)
            bands = (
                max(e for e in edges if e <= x) for edges, x in zip(scales.values(), values, strict=True)
            )
            exposure[cell := (*bands, int(time >= switch))] += 0.25
        events[cell] += died
    timing = DATES
    if is_duration:
        data = data.with_columns(
            pl.col("end", "treated_on") - pl.col("start"), age=pl.col("start") - pl.col("born")
        )
        timing = {"duration": "end", "event": "died"}
    table = rf.person_time(data, **timing, scales=scales, time_varying=SWITCH)
    assert table.drop("events_variance").rows() == [(*c, events[c], exposure[c]) for c in sorted(exposure)]


def test_a_switch_between_dates_keeps_the_scales_running():
    people = {
        "born": ["1940-07-01"] * 2,
        "start": ["2000-01-01"] * 2,
        "end": ["2002-01-01"] * 2,
        "died": [1, 0],
    }
    scales = {"age": [0, 60], "since_entry": [0, 1], "since_treated": [0, 1]}
    table = rf.person_time(
        people | {"treated_on": ["2000-03-01", None]}, **DATES, scales=scales, time_varying=SWITCH
    )
    actual = table.select(pl.exclude("events_variance", "exposure"), (pl.col("exposure") * 365.25).round())
    assert actual.rows() == [
        (0, 0, 0, 0, 0, 60 + 182),
        (0, 0, 0, 1, 0, 122),
        (60, 0, 0, 0, 0, 184),
        (60, 0, 0, 1, 0, 184),
        (60, 1, 0, 0, 0, 365),
        (60, 1, 0, 1, 0, 59),
        (60, 1, 1, 1, 1, 306),
    ]


def test_a_treatment_without_effect_has_no_immortal_time_bias():
    random = np.random.default_rng(1)
    death, start = random.exponential(2, (2, 20_000))
    data = {"years": death, "died": 1, "treated_on": np.where(start < death, start, np.nan)}
    table = rf.person_time(data, duration="years", event="died", time_varying=SWITCH)
    assert rf.fit("events ~ treated", table, exposure="exposure").coef["treated"] == pytest.approx(
        0, abs=0.04
    )


def test_decimal_years_on_an_edge_leave_no_sliver_and_mix_with_dates():
    people = {"born": [1940.1], "start": [1990.3], "end": [2000.1], "died": [1]}
    scales = {"age": [0, 60], "period": [1990, 2000]}
    table = rf.person_time(people, **DATES, scales=scales)
    assert_allclose(table.drop("events_variance"), [[0, 1990, 0, 9.7], [0, 2000, 1, 0.1]], rtol=1e-10)
    for changes in ({"born": ["1940-03-01"]}, {"born": [1941]}, {"end": ["2000-02-06"]}):
        assert_allclose(rf.person_time(people | changes, **DATES, scales=scales), table, atol=0.004)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"end": [2001.5, 2002.5, 9999]}, {}, "outside the years"),
        ({}, {"time_varying": "treated_on"}, "maps each new column"),
        ({}, {"time_varying": {"treated": "treted_on"}}, "treated_on"),
        ({}, {"time_varying": {"events": "treated_on"}}, "two columns named"),
        ({}, {"time_varying": SWITCH, "scales": {"since_treated": [1, 2]}}, "must start at 0"),
    ],
)
def test_invalid_switches_and_years_are_refused(changes, options, message):
    people = {"born": 1940.5, "start": 2000.5, "end": [2003.1] * 3, "died": 0, "treated_on": 2001.2}
    with pytest.raises(rf.RatefitError, match=message):
        rf.person_time(people | changes, **DATES, **options)


def test_ready_made_expected_counts_give_exact_limits():
    data = {"town": ["a", "b"], "deaths": [12, 30], "expected": [8.5, 31.0]}
    table = rf.smr(data, events="deaths", expected="expected", by="town")
    limits = stats.chi2.ppf([0.025, 0.975], [24, 26]) / 2
    assert_allclose(table["smr", "lower", "upper"].row(0), np.append(12, limits) / 8.5)
    for options in ({}, {"expected": "expected", "reference": "internal"}):
        with pytest.raises(rf.RatefitError, match="expected="):
            rf.smr(data, events="deaths", **options)


def test_the_new_standards_match_their_published_totals():
    nchs = [13818, 55317, 145565, 138646, 135573, 162613, 134834, 87247, 66037, 44842, 15508]
    pooled = rf.standard_population("us2000", [0, 1, *range(5, 86, 10)])["weight"]
    assert_allclose(pooled, nchs, atol=1)  # each table is rounded to a total of one million
    assert pooled.sum() == 1_000_000
    assert rf.standard_population("segi", [0, 15, 45, 65])["weight"].to_list() == [31e3, 43e3, 19e3, 7e3]


def test_the_commands_take_switches_and_expected_counts():
    def run_command(command, data):
        result = CliRunner().invoke(main, f"{command} --format csv", input=data.write_csv())
        return pl.read_csv(io.StringIO(result.stdout))

    data = simulate_quarters(0)
    table = run_command(
        "person-time - --entry start --exit end --event died --time-varying treated=treated_on", data
    )
    assert_frame_equal(table, rf.person_time(data, **DATES, time_varying=SWITCH), check_dtypes=False)
    actual = run_command("smr - --events events --expected exposure --by treated", table)
    assert_allclose(actual, rf.smr(table, events="events", expected="exposure", by="treated"))
