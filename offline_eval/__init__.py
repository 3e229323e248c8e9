"""Off-policy evaluation for tabular, finite-horizon problems."""

from offline_eval.data.dataset import Dataset
from offline_eval.data.episodes import Episode
from offline_eval.data.loading import load_dataset
from offline_eval.errors import InputError
from offline_eval.estimators.base import Estimator
from offline_eval.estimators.estimate import Estimate
from offline_eval.tabular.mdp import TabularMDP
from offline_eval.tabular.policy import TabularPolicy
from offline_eval.version import __version__

__all__ = [
    "Dataset",
    "Episode",
    "Estimate",
    "Estimator",
    "InputError",
    "TabularMDP",
    "TabularPolicy",
    "__version__",
    "load_dataset",
]
