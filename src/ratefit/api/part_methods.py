"""Methods of `Fit` and `Posterior` for zero-inflated, hurdle and truncated models."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from ratefit.arrays import Array
from ratefit.errors import RatefitError
from ratefit.families import CountFamily
from ratefit.formula.chunk import Chunk
from ratefit.postestimation import overall_ratios
from ratefit.postestimation.prediction_design import check_group
from ratefit.results.distribution import Interval, PredictionDesign
from ratefit.results.fit.result import FitResult
from ratefit.results.result import Result
lazy from ratefit.postestimation import part_predictions
lazy from ratefit.results.bayes.draws import Draws

_MAX_DRAW_COUNT = 1_000  # the Monte Carlo error of a probability is then about 3% of its posterior sd


class PartMethods(Result):
    def __getstate__(self) -> dict[str, Any]:
        """Rows that are not in memory are not pickled, so the summary's ratios must be."""
        state = super().__getstate__()
        if self.model.source is not None and self.model.source.is_in_memory:
            return state
        table = overall_ratios.get_default_ratios(self)
        return state if table is None else state | {overall_ratios.CACHE_KEY: table}

    def estimate_overall_ratios(
        self,
        terms: str | Sequence[str] | None = None,
        *,
        increments: Mapping[str, float] | None = None,
        values: Mapping[str, Sequence[Any]] | None = None,
    ) -> pl.DataFrame:
        """Ratios of overall rates, standardised to the fitted rows, through every part of the model.

        Args:
            terms: The variables to include. By default all that the mean depends on.
            increments: The step that is added to each row's value of a numeric term, as in {"bmi": 5}.
            values: The points at which to compare a curve, the reference first, as in {"age": [40, 60]}.

        Returns:
            `variable, term, comparison, estimate, lower, upper, p`. A posterior has no `p`.

        Raises:
            RatefitError: If a name is unknown, or a loaded result lacks the rows for other than the defaults.
        """
        return overall_ratios.compute_overall_ratios(self, terms, increments, values)

    def predict_parts(self, new: Any, *, group: str | None = None, unseen: str = "error") -> pl.DataFrame:
        """Each part of the model for each row of `new`, which must have any exposure column.

        Args:
            new: The rows.
            group: As in `predict_rate`. Parts other than the count take a typical group for a new one.
            unseen: As in `predict_rate`.

        Returns:
            `row, part, estimate, lower, upper`. The parts are "count", the mean before any inflation or
            truncation; "zero", the probability of a structural zero; "positive", P(y > 0); and "alpha".

        Raises:
            RatefitError: If the model is linear, or `new` lacks a column.
        """
        parameters = self._get_parameters(1)
        group = check_group(self.model.encoder, group, unseen)
        return part_predictions.predict_parts(
            self.model, self.distribution, parameters, new, group, self.level
        )

    def predict_probabilities(
        self, new: Any, counts: Sequence[int] | int = 0, *, group: str | None = None, unseen: str = "error"
    ) -> pl.DataFrame:
        """P(y = k) under the model's family, for each row of `new`. A posterior averages over its draws.

        Args:
            new: The rows, with any exposure column.
            counts: The values of k, such as range(5).
            group: As in `predict_rate`.
            unseen: As in `predict_rate`.

        Returns:
            `row, count, probability`.

        Raises:
            RatefitError: If the model is linear, or a count is not a whole number from 0.
        """
        parameters = self._get_parameters(_MAX_DRAW_COUNT)
        group = check_group(self.model.encoder, group, unseen)
        return part_predictions.predict_probabilities(
            self.model, self.distribution, parameters, new, counts, group, self.level
        )

    def _get_parameters(self, draw_count: int) -> part_predictions.Parameters:
        """Return the estimates or, if `draw_count` is above 1, that many draws of a posterior."""
        if isinstance(self, FitResult):
            normal, family = self.distribution, self.model.family_type.from_variances(self.contents.auxiliary)
            if not isinstance(family, CountFamily):
                raise RatefitError("A linear model has no distribution for a count. Use poisson or negbin.")
            effects = np.empty(0) if normal.effects is None else normal.effects.values
            return part_predictions.Parameters(family, normal.encoded_coefficients, effects)
        draws = self.distribution
        assert isinstance(draws, Draws)
        if draw_count == 1:
            return part_predictions.Parameters(
                draws.median_family, draws.coefficients.mean(axis=0), draws.effects.mean(axis=0)
            )
        draws = draws.thin_draws(draw_count)
        return part_predictions.Parameters(draws.family, draws.coefficients, draws.effects)

    def _compute_inflation(self, mean: Array) -> Array | float:
        """The factor by which a count's variance exceeds the family's."""
        if not isinstance(self, FitResult):
            return 1.0
        return self.contents.measures.inflation + self.contents.measures.inflation_slope * mean

    def _compute_compound_limits(self, chunk: Chunk, points: PredictionDesign, mean: Interval) -> Interval:
        inflation = self._compute_inflation(mean.estimate)
        return part_predictions.compute_count_limits(
            self.model, self.distribution, self._get_parameters(1), chunk, points, mean, inflation, self.level
        )

    def compute_row_variances(self, chunk: Chunk, points: PredictionDesign, mean: Array) -> Array:
        if not self.model.family_type.is_compound:
            return super().compute_row_variances(chunk, points, mean)
        parameters = self._get_parameters(1)
        variances = part_predictions.compute_variances(self.model, parameters, chunk, points, mean)
        return self._compute_inflation(mean) * variances
