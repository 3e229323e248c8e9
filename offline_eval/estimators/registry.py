"""The estimators by name, as the command line and the study runner know them."""

from offline_eval.errors import InputError
from offline_eval.estimators.base import Estimator
from offline_eval.estimators.doubly_robust import DR, MAGIC, WDR
from offline_eval.estimators.folds import DoubleRL, SplitTMIS
from offline_eval.estimators.importance import IS, PDIS, WIS, WPDIS
from offline_eval.estimators.monte_carlo import MonteCarlo
from offline_eval.estimators.smis import SMIS
from offline_eval.estimators.tmis import TMIS

ESTIMATORS: dict[str, type[Estimator]] = {
    kind.__name__: kind
    for kind in (TMIS, MonteCarlo, IS, WIS, PDIS, WPDIS, SMIS, SplitTMIS, DR, WDR, MAGIC, DoubleRL)
}


def estimator_named(name: str) -> Estimator:
    """The estimator of this name, with its defaults. Case, hyphens and underscores are ignored."""
    wanted = name.casefold().replace("-", "").replace("_", "")
    for known, kind in ESTIMATORS.items():
        if known.casefold() == wanted:
            return kind()
    raise InputError(f"there is no estimator {name!r}; choose from {', '.join(ESTIMATORS)}")
