"""Scores of a model's predictions for rows that it was not fitted to."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from ratefit.api.fit import fit
from ratefit.arguments import check_choice, check_column, check_integer
from ratefit.arrays import Array
from ratefit.data.columns import to_factor
from ratefit.data.frames import prepend_labels, to_frame
from ratefit.data.sources import is_dask, read_whole_frame
from ratefit.errors import RatefitError, RatefitWarning
from ratefit.formula.chunk import Chunk
from ratefit.formula.model_frame import ModelFrame
from ratefit.postestimation.new_rows import allow_new_levels, read_new_rows
from ratefit.postestimation.row_predictions import RowPredictions, concatenate_predictions, predict_rows
from ratefit.postestimation.scores import drop_unscored_rows, tabulate_scores
from ratefit.results.empty_groups import get_empty_group_chunks, list_level_codes
from ratefit.results.result import Result
lazy from ratefit.api.bayes import bayes

METHODS = ("fit", "bayes")
MAX_FOLD_COUNT = 1_000


def cross_validate(
    formula: str,
    data: Any,
    *,
    folds: int | str = 5,
    by: str | None = None,
    method: str = "fit",
    seed: int = 0,
    **options: Any,
) -> pl.DataFrame:
    """Fit the model without each fold in turn, and score its predictions for that fold.

    Args:
        formula: As for `fit`.
        data: A frame, a dict of columns or a path. It is read into memory.
        folds: The number of folds, or the column that gives each row's fold.
        by: The column whose groups are held out whole. By default it is `cluster`, where there is one.
            Otherwise a model with `time` holds out consecutive times, and any other holds out random rows.
        method: "fit" or "bayes".
        seed: For the assignment to folds, so that two models with one seed have the same folds.
        **options: The other arguments of `fit` or `bayes`, such as `exposure` and `family`.

    Returns:
        `fold`, then the columns of `score_predictions`. The last row, "all", pools the held-out rows.

    Raises:
        RatefitError: If there are fewer groups than folds, or the model cannot be fitted without a fold.
    """
    if is_dask(data):
        raise RatefitError("cross_validate() needs the rows in memory. Collect the Dask frame first.")
    estimate_model = fit if check_choice("method", method, METHODS) == "fit" else bayes
    options["seed"] = check_integer("seed", seed, 0, 2**63 - 1)
    if not isinstance(folds, str):
        folds = check_integer("folds", folds, 2, MAX_FOLD_COUNT)
    elif by is not None:
        raise RatefitError(f"by= does not apply where the column folds={folds!r} assigns the folds.")
    table = read_whole_frame(data)
    # The whole model checks the arguments, and shows which rows are usable.
    frame = estimate_model(formula, table, **options).model.require_frame("Cross-validation")
    spec, table = frame.spec, table[_list_usable_rows(frame)]
    labels, pieces, unscored_count = [], [], 0
    for label, training, held_out in _split_rows(frame, table, folds, by, np.random.default_rng(seed)):
        try:
            result = estimate_model(formula, training, **options)
        except RatefitError as error:
            raise RatefitError(f"Without fold {label}: {error}") from error
        predictions, count = _predict_fold(result, held_out)
        labels.append(label)
        pieces.append(predictions)
        unscored_count += count
    pooled = drop_unscored_rows(concatenate_predictions(pieces), unscored_count)
    pieces = [piece.select_rows(~np.isnan(piece.rates)) for piece in pieces]
    scores = [tabulate_scores(piece, spec.frequency_column is not None) for piece in (*pieces, pooled)]
    return prepend_labels({"fold": [*labels, "all"]}, pl.concat(scores))


def _list_usable_rows(frame: ModelFrame) -> Array:
    def list_indexes(chunk: Chunk) -> list[Array]:
        return [chunk.origin.get_row_indexes(np.arange(chunk.row_count))]

    sources = filter(None, (frame.chunks, get_empty_group_chunks(frame)))
    return np.sort(np.concatenate([part for chunks in sources for part in chunks.map_reduce(list_indexes)]))


def _encode_groups(table: pl.DataFrame, names: tuple[str, ...]) -> Array:
    columns = to_frame(table, names)
    for column in columns:
        if (to_factor(column).codes < 0).any():
            raise RatefitError(f"Column {column.name!r} assigns rows to folds, so it cannot have gaps.")
    return columns.select(pl.struct(pl.all()).rank("dense")).to_series().to_numpy().astype(np.intp) - 1


def _split_rows(
    frame: ModelFrame, table: pl.DataFrame, folds: int | str, by: str | None, random: np.random.Generator
) -> Iterator[tuple[str, pl.DataFrame, pl.DataFrame]]:
    """Yield each fold's label, training rows and held-out rows."""
    spec = frame.spec
    names = spec.clusterings[0].columns if spec.clusters else ()
    names = names if by is None else (check_column("by", by),)
    if isinstance(folds, str):
        codes = _encode_groups(table, (folds,))
        labels = table[folds].unique().sort().cast(pl.String).to_list()
        if not 2 <= len(labels) <= MAX_FOLD_COUNT:
            raise RatefitError(f"folds={folds!r} has {len(labels):,} values, not 2 to {MAX_FOLD_COUNT:,}.")
    elif (name := spec.frequency_column) is not None and not names and spec.time is None:
        copies = table[name].cast(pl.Float64).to_numpy()
        for index, counts in enumerate(random.multinomial(copies.astype(np.int64), [1 / folds] * folds).T):
            parts = (table.with_columns(pl.Series(name, x)).filter(x > 0) for x in (copies - counts, counts))
            yield str(index + 1), next(parts), next(parts)
        return
    else:
        units = names or tuple(filter(None, [spec.time]))
        codes = _encode_groups(table, units) if units else np.arange(table.height)
        if (count := int(codes.max()) + 1) < folds:
            raise RatefitError(f"folds={folds} exceeds the {count:,} {' and '.join(units) or 'row'} values.")
        order = np.arange(count) if units and not names else random.permutation(count)
        codes, labels = (order * folds // count)[codes], [str(index + 1) for index in range(folds)]
    for index, label in enumerate(labels):
        yield label, table.filter(codes != index), table.filter(codes == index)


def _predict_fold(result: Result, held_out: pl.DataFrame) -> tuple[RowPredictions, int]:
    """Return the predictions, and the number of rows left out for a level that the training rows lack."""
    model = result.model
    with warnings.catch_warnings(action="ignore", category=RatefitWarning):  # a fold is within the data
        chunks = read_new_rows(model, held_out, None, with_outcome=True).chunks.parts
    fixed_count = len(list_level_codes(model.design_spec, chunks[0])) - len(model.spec.formula.random)
    for index, chunk in enumerate(chunks):
        codes = np.reshape(list_level_codes(model.design_spec, chunk)[:fixed_count], (-1, chunk.row_count))
        chunks[index] = chunk.select_rows(np.flatnonzero((codes >= 0).all(axis=0)))
    if not (count := sum(chunk.row_count for chunk in chunks)):
        raise RatefitError(
            "Every row of a fold has a level that the other folds lack, so it has no prediction. Hold out "
            "other units with by= or folds=, or give those levels random effects, as in (1 | clinic)."
        )
    return predict_rows(result, chunks, allow_new_levels(model, None)), held_out.height - count
