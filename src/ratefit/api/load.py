"""Opening a saved result."""

import os

from ratefit.api.bayes import Posterior
from ratefit.api.fit import Fit
from ratefit.serialization import document


def load(path: str | os.PathLike[str]) -> Fit | Posterior:
    """Open a result that `save` wrote. It predicts as the original did; `with_data` attaches its rows.

    Args:
        path: The JSON file.

    Returns:
        A `Fit` or a `Posterior`, without rows.

    Raises:
        RatefitError: If the file is not a valid saved result, or has a later format version.
    """
    return document.load(path, Fit, Posterior)
