"""A rate model as a scikit-learn estimator."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from ratefit.api.fit import fit
from ratefit.arrays import Array
from ratefit.data.frames import to_frame
from ratefit.data.sources import read_whole_frame
from ratefit.errors import RatefitError
from ratefit.formula.terms import read_formula
from ratefit.postestimation.new_rows import allow_new_levels, read_new_rows
from ratefit.postestimation.row_predictions import predict_rows
from ratefit.postestimation.scores import drop_unscored_rows, tabulate_scores

_OUTCOME_COLUMN, _WEIGHT_COLUMN = "y", "sample_weight"


class RateRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn regressor that predicts counts, for pipelines, searches and `cross_val_score`.

    `X` is a frame with the formula's columns and the exposure. An array's columns are x0, x1 and so on.

    Args:
        formula: As for `fit`. If the outcome is passed as `y`, it may begin with "~".
        exposure: The column of `X` with the time or size at risk.
        family: As for `fit`.
        se: As for `fit`.
        cluster: As for `fit`.
        time: As for `fit`.
        weights: The column of `X` by which each row's log-likelihood is multiplied.
        weight_type: As for `fit`, for `weights` or `sample_weight`. The latter is "precision" by default.
        options: Any other arguments of `fit`, such as {"zero_inflation": "~ age"}.

    Attributes:
        result_: The `Fit`, with its summary, tables and plots.
        coef_: Its coefficients, in the order of `result_.coef`.
    """

    def __init__(
        self,
        formula: str,
        exposure: str | None = None,
        *,
        family: str = "poisson",
        se: str = "auto",
        cluster: str | None = None,
        time: str | None = None,
        weights: str | None = None,
        weight_type: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.formula, self.exposure, self.family, self.se = formula, exposure, family, se
        self.cluster, self.time, self.options = cluster, time, options
        self.weights, self.weight_type = weights, weight_type

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model.

        Args:
            X: The rows.
            y: The counts, which replace the formula's outcome. By default that is a column of `X`.
            sample_weight: A weight for each row.

        Returns:
            The estimator.

        Raises:
            RatefitError: For anything that `ratefit.fit` refuses.
        """
        arguments = self.get_params(deep=False)
        del arguments["formula"]
        arguments |= arguments.pop("options") or {}
        frame = _read_features(X)
        self.n_features_in_, self.feature_names_in_ = frame.width, np.array(frame.columns, object)
        left, separator, right = str(self.formula).partition("~")
        if y is not None:
            if not left.strip() or read_formula(self.formula).response.kind != "name":
                left = _find_unused_name(frame, _OUTCOME_COLUMN) + " "
            frame = _add_column(frame, read_formula(left + separator + right).response.value, y)
        if sample_weight is not None:
            if self.weights is not None:
                raise RatefitError(f"Give weights={self.weights!r} or sample_weight, not both.")
            name = _find_unused_name(frame, _WEIGHT_COLUMN)
            frame = _add_column(frame, name, sample_weight)
            arguments |= {"weights": name, "weight_type": self.weight_type or "precision"}
        self.result_ = fit(left + separator + right, frame, **arguments)
        self.coef_ = self.result_.coefficients.estimate
        return self

    def predict(self, X: Any) -> Array:
        """Predict counts.

        Args:
            X: The rows, with the exposure.

        Returns:
            Each row's expected count, or NaN if it has a missing value.

        Raises:
            RatefitError: If a column is absent, or a factor has an unseen level.
        """
        check_is_fitted(self)
        counts = self.result_.predict_count(
            _read_features(X), group=allow_new_levels(self.result_.model, None)
        )
        return counts["estimate"].to_numpy(writable=True)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The share of the Poisson deviance that is explained, against one common rate.

        Args:
            X: The rows, with the exposure.
            y: The counts. By default they are a column of `X`.
            sample_weight: A weight for each row.

        Returns:
            `deviance_explained` of `score_predictions`: at most 1, and higher is better.

        Raises:
            RatefitError: If a column is absent, or a factor has an unseen level.
        """
        check_is_fitted(self)
        frame, model = _read_features(X), self.result_.model
        if y is not None and model.spec.formula.response.kind == "name":
            frame = _add_column(frame, model.spec.formula.response.value, y)
        chunks = read_new_rows(model, frame, None, with_outcome=True, drop_incomplete=True).chunks.parts
        rows = predict_rows(self.result_, chunks, allow_new_levels(model, None))
        if sample_weight is not None:
            weights = _add_column(frame, _WEIGHT_COLUMN, sample_weight)[_WEIGHT_COLUMN].to_numpy()
            indexes = [chunk.origin.get_row_indexes(np.arange(chunk.row_count)) for chunk in chunks]
            rows = rows._replace(weights=weights[np.concatenate(indexes)])
        rows = drop_unscored_rows(rows, frame.height - len(rows.events))
        return float(tabulate_scores(rows, False)["deviance_explained"][0])


def _read_features(features: Any) -> pl.DataFrame:
    if isinstance(features, np.ndarray) and features.ndim == 2:
        features = {f"x{index}": column for index, column in enumerate(features.T)}
    return read_whole_frame(features)


def _find_unused_name(frame: pl.DataFrame, name: str) -> str:
    while name in frame:
        name += "_"
    return name


def _add_column(frame: pl.DataFrame, name: str, values: Any) -> pl.DataFrame:
    column = to_frame({name: np.ravel(values)}, [name]).to_series()
    if len(column) != frame.height:
        raise RatefitError(f"{name} has {len(column):,} values, but X has {frame.height:,} rows.")
    return frame.with_columns(column)
