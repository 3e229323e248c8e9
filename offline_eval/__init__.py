"""Off-policy evaluation for tabular, finite-horizon problems."""

import lazy_loader

import offline_eval.envs  # noqa: F401  (registers the OfflineEval/ environments)

# The public names are listed in __init__.pyi. Loading them on demand keeps commands quick to start.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
