"""Other packages' names for a family, which are refused with the arguments to use."""

import re
from collections.abc import Collection

from ratefit.arguments import check_choice
from ratefit.errors import RatefitError

_NEGBIN, _NEGBIN1 = 'family="negbin"', 'family="negbin1"'
# From R's stats, MASS, glmmTMB, mgcv, brms, gamlss and VGAM, and from statsmodels, Bambi and Stata.
_NAMES_BY_REPLACEMENT = {
    'family="poisson"': "pois po poissonff ppml fepois ppmlhdfe",
    'family="poisson", whose default errors in fit() allow for overdispersion, or se="quasi"': "quasipoisson",
    _NEGBIN: "nbinom2 nbinom nb nb2 nbi nbreg negbin2 negbinom negbinomial negativebinomial glmnb",
    _NEGBIN1: "nbinom1 nb1 nbii",
    'family="linear"': "gaussian normal ols lm",
    'family="poisson", whose ratios are risk ratios for a 0/1 outcome': "binomial bernoulli logit logistic",
    'family="poisson", zero_inflation="~ 1"': "zip zipoisson zeroinflatedpoisson",
    f'{_NEGBIN}, zero_inflation="~ 1"': "zinb zinbi zinegbinomial zeroinflatednegbinomial "
    "zeroinflatednegativebinomial zeroinflatednegativebinomialp",
    'family="poisson", hurdle="~ 1"': "hurdle hurdlepoisson zap zapoisson ziplss",
    f'{_NEGBIN}, hurdle="~ 1"': "hurdlenegbinomial hurdlenegativebinomial zanbi zanegbinomial",
    'family="poisson", truncated=True': "truncatedpoisson pospoisson ztp tpoisson",
    f"{_NEGBIN}, truncated=True": "truncatednbinom2 posnegbinomial ztnb tnbreg",
    f"{_NEGBIN1}, truncated=True": "truncatednbinom1",
}


def check_family_name(family: object, choices: Collection[str]) -> str:
    """Return the one of `choices` that `family` spells, in any letter case."""
    key = re.sub(r"[\W_]", "", str(family).casefold())
    for replacement, names in _NAMES_BY_REPLACEMENT.items():
        if key in names.split():
            raise RatefitError(f"family={family!r} is another package's name. Use {replacement}.")
    return check_choice("family", family, choices)
