"""The ICU-Sepsis model, which its authors built from the MIMIC-III records.

Only the package's arrays are needed: `pip install --no-deps icu-sepsis`.
"""

import importlib.util
from functools import cache
from pathlib import Path

import numpy as np

import offline_eval as oe

TERMINAL_STATES = 3  # death, survival and the absorbing state, numbered last


@cache
def load(horizon: int = 60) -> tuple[oe.TabularMDP, oe.TabularPolicy]:
    """The model, and the clinicians' policy."""
    spec = importlib.util.find_spec("icu_sepsis")
    if spec is None:
        raise SystemExit("This needs the ICU-Sepsis arrays: pip install --no-deps icu-sepsis")
    arrays = np.load(Path(spec.origin).parent / "envs" / "assets" / "dynamics.npz")
    n_states = len(arrays["d_0"])
    mdp = oe.TabularMDP.from_arrays(
        transitions=arrays["tx_mat"],
        rewards=arrays["r_mat"],
        start=arrays["d_0"],
        horizon=horizon,
        terminal=np.arange(n_states) >= n_states - TERMINAL_STATES,
    )
    return mdp, oe.TabularPolicy(arrays["expert_policy"])


def nudged(mdp: oe.TabularMDP, clinicians: oe.TabularPolicy, share: float) -> oe.TabularPolicy:
    """The clinicians' policy, replaced by the best action with probability `share`."""
    greedy = oe.TabularPolicy.greedy(mdp.optimal_q()[0]).probs
    mixed = (1 - share) * clinicians.probs + share * greedy
    return oe.TabularPolicy(mixed * clinicians.defined[:, None])
