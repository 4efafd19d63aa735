"""Tests and comparisons shared by `Fit` and `Posterior`."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from ratefit.results.result import Result
lazy from ratefit.postestimation import smooth_tests
lazy from ratefit.postestimation.additive_interaction import Exposure, estimate_reri
lazy from ratefit.postestimation.area_risks import tabulate_area_risks
lazy from ratefit.postestimation.hypotheses import parse_hypotheses
lazy from ratefit.postestimation.level_comparisons import compare_levels
lazy from ratefit.postestimation.marginal_effects import estimate_marginal_effects
lazy from ratefit.postestimation.term_tests import tabulate_term_tests
lazy from ratefit.postestimation.trend import Scores, compute_trend_test
lazy from ratefit.results.joint_test import tabulate_tests


class Comparisons(Result):
    def test(self, terms: str | Sequence[str]) -> pl.DataFrame:
        """The joint Wald test that some terms or coefficients are all zero.

        Args:
            terms: A term, a coefficient, or a list of them.

        Returns:
            `statistic, df, p`, the `distribution` of the statistic, and the `denominator_df` of an F.

        Raises:
            RatefitError: If a term is unknown or has no estimate.
        """
        return tabulate_tests([smooth_tests.compute_zero_test(self, terms)])

    def estimate_area_risks(self, above: float = 1.0) -> pl.DataFrame:
        """Each area's relative risk under `bym2`, against a typical area with the same covariates.

        Args:
            above: The relative risk whose exceedance probability is given.

        Returns:
            `area, estimate, lower, upper, probability`, for every area of `neighbors`. For a `Fit`, the
            probability is from a normal approximation.

        Raises:
            RatefitError: If the model has no spatial term, or `above` is not positive.
        """
        return tabulate_area_risks(self, above)

    def test_linearity(self, term: str) -> pl.DataFrame:
        """The Wald test that a spline, smooth or polynomial is a straight line.

        Args:
            term: The term, or its column.

        Returns:
            The columns of `test`.

        Raises:
            RatefitError: If the term is unknown, or has no curved part.
        """
        return tabulate_tests([smooth_tests.compute_linearity_test(self, term)])

    def test_smooths(self) -> pl.DataFrame:
        """The effective degrees of freedom of each smooth curve, and the tests that it is flat or straight.

        Returns:
            `curve, edf, max_edf`, the columns of `test`, and `linearity_p`.

        Raises:
            RatefitError: If the model has no smooth term.
        """
        return smooth_tests.tabulate_curve_tests(self)

    def test_terms(self) -> pl.DataFrame:
        """A type II Wald test of each term: given every other term that does not contain it.

        Returns:
            `term` and the columns of `test`. A term without an estimate has NaN.
        """
        return tabulate_term_tests(self)

    def test_hypothesis(self, hypothesis: str | Sequence[str]) -> pl.DataFrame:
        """The Wald test of linear equations of the coefficients, on the scale of `coef`.

        Args:
            hypothesis: Such as "a = b", "a = b = 0" or "a + 2 * b = log(1.5)". A list is tested jointly.

        Returns:
            The columns of `test`.

        Raises:
            RatefitError: If an equation is not linear, or names a coefficient that has no estimate.
        """
        return tabulate_tests([self.test_restrictions(*parse_hypotheses(list(self.coef), hypothesis))])

    def test_trend(self, column: str, scores: Scores = None, *, group: str | None = None) -> pl.DataFrame:
        """The test for a linear trend in the log adjusted rate over ordered levels.

        Args:
            column: A factor, or a column in `bands()`.
            scores: The levels in order, or a mapping from level to score. By default numeric levels are
                their own scores, and others are ranked.
            group: As in `predict_rate`.

        Returns:
            The columns of `test`, then `estimate, lower, upper` of the rate ratio for one unit of score.

        Raises:
            RatefitError: If the levels have no known order, or one has no estimate.
        """
        return compute_trend_test(self, column, scores, group)

    def compare_levels(
        self,
        column: str,
        by: str | Sequence[str] | None = None,
        pairs: str = "reference",
        adjust: str | None = None,
        *,
        values: Sequence[Any] | None = None,
        group: str | None = None,
    ) -> pl.DataFrame:
        """Ratios of adjusted rates between the levels of a column, each averaged over its subgroup's rows.

        Args:
            column: The predictor whose levels are compared.
            by: The column, or several, whose levels are the subgroups.
            pairs: "reference" compares each level with the first, and "all" compares every pair.
            adjust: "holm" or "tukey" adjusts the p-values and the limits, within each subgroup.
            values: The levels or numbers to compare, the reference first. By default all levels.
            group: As in `predict_rate`.

        Returns:
            The `by` columns and `level, reference, estimate, lower, upper, p`. With `by`, `interaction_p`
            tests that the ratios are the same in every subgroup.

        Raises:
            RatefitError: If a column is continuous, or the ratios need rows that a loaded result lacks.
        """
        return compare_levels(self, column, by, pairs, adjust, values, group)

    def estimate_additive_interaction(
        self, a: Exposure, b: Exposure, *, group: str | None = None
    ) -> pl.DataFrame:
        """The relative excess risk due to interaction (RERI): RR11 - RR10 - RR01 + 1, of adjusted rates.

        Args:
            a: A column, or a mapping from one column to its values with the unexposed first.
            b: The other exposure, in the same form.
            group: As in `predict_rate`.

        Returns:
            The two columns and `estimate, lower, upper, p`, for each combination of exposed levels.

        Raises:
            RatefitError: If a column is not a predictor, or is continuous and has no values given.
        """
        return estimate_reri(self, a, b, group)

    def estimate_marginal_effects(
        self, columns: str | Sequence[str] | None = None, *, group: str | None = None
    ) -> pl.DataFrame:
        """The mean over the fitted rows of the derivative of the expected count.

        A factor, bands or a 0/1 column has instead the mean difference from its reference level.

        Args:
            columns: The predictors. By default all of them.
            group: As in `predict_rate`.

        Returns:
            `term, estimate, lower, upper, p`, and `change`, which is "derivative" or the levels compared.

        Raises:
            RatefitError: If the rate jumps in a numeric column, or a loaded result has no rows attached.
        """
        return estimate_marginal_effects(self, columns, group)
