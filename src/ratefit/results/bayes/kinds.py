"""The kinds of prior, as plain data. `ratefit.priors` checks their arguments and makes them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Normal:
    mean: float
    sd: float
    centered: bool = False
    is_rate: bool = False  # stated as a rate, so it cannot be meant for a ratio

    def __str__(self) -> str:
        return f"normal({round(self.mean, 14):z.4g}, {self.sd:.4g}{_format_centering(self.centered)})"


@dataclass(frozen=True)
class StudentT:
    df: float
    mean: float
    scale: float
    centered: bool = False

    def __str__(self) -> str:
        return (
            f"student_t({self.df:.4g}, {self.mean:.4g}, {self.scale:.4g}{_format_centering(self.centered)})"
        )


@dataclass(frozen=True)
class MultivariateNormal:
    mean: tuple[float, ...]
    cov: tuple[tuple[float, ...], ...]
    centered: bool = False

    def __str__(self) -> str:
        return f"mvnormal({len(self.mean)} coefficients{_format_centering(self.centered)})"


@dataclass(frozen=True)
class Exponential:
    mean: float

    def __str__(self) -> str:
        return f"exponential({self.mean:.4g})"


@dataclass(frozen=True)
class Beta:
    a: float
    b: float

    def __str__(self) -> str:
        return f"beta({self.a:.4g}, {self.b:.4g})"


@dataclass(frozen=True)
class LKJ:
    eta: float

    def __str__(self) -> str:
        return f"lkj({self.eta:.4g})"


CoefficientPrior = Normal | StudentT | MultivariateNormal
Prior = CoefficientPrior | Exponential | Beta | LKJ


def _format_centering(centered: bool) -> str:
    return ", centered=True" if centered else ""
