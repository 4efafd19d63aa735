"""What is to be estimated: the rows, and the numbers of coefficients and of groups' levels."""

from dataclasses import dataclass

from ratefit.data.partitions import Partitions
from ratefit.model.partition import EncodedPartition
lazy from ratefit.latent.penalty import Penalty
lazy from ratefit.latent.prior import LatentPrior


@dataclass(frozen=True)
class Problem:
    partitions: Partitions[EncodedPartition]
    row_count: int
    column_count: int
    level_counts: tuple[int, ...]
    has_intercept: bool = False
    weight_type: str | None = None
    latent: LatentPrior | None = None  # without it, any groups' effects are absorbed
    penalty: Penalty | None = None  # on the coefficients of smooth terms

    @property
    def latent_count(self) -> int:
        return 0 if self.latent is None else len(self.latent.hyperparameters)
