"""The registry of latent terms. A new kind is one module here and one entry in `LATENT_TERMS`."""

from ratefit.latent.autoregressive import Autoregressive
from ratefit.latent.base import LatentTerm, ParameterSpec, TermSpec
from ratefit.latent.bym2 import BYM2
from ratefit.latent.random_intercept import RandomIntercept
from ratefit.latent.random_slopes import RandomSlopes

__all__ = ["DEFAULT_KIND", "LATENT_TERMS", "SLOPES_KIND", "LatentTerm", "ParameterSpec", "TermSpec"]

LATENT_TERMS: dict[str, type[LatentTerm]] = {
    term.kind: term for term in (RandomIntercept, RandomSlopes, Autoregressive, BYM2)
}
DEFAULT_KIND = RandomIntercept.kind  # that of (1 | group)
SLOPES_KIND = RandomSlopes.kind  # that of (1 + x | group)
