"""SCOPE-RL's point estimates and their times. Run by the interpreter that has SCOPE-RL.

    python scope_rl_side.py JOB.npz [--estimators IS DR ...] [--repeats N]

JOB.npz holds a log as `Dataset.from_arrays` takes it (states, actions, rewards, action_probs,
lengths, terminated, final_states, horizon), `policies` (K, S, A), `gamma`, and perhaps `q`, of
shape (S, A) or (H, S, A). It prints {estimator: {"values": [K numbers], "seconds": best time}}.

The time covers what SCOPE-RL needs from its caller too, written as fast plain NumPy: padding
ragged episodes, looking the tables up at every step, and fitting Q unless `q` is given.
"""

import argparse
import json
import time

import numpy as np
from scope_rl.ope import discrete

ESTIMATORS = {
    "IS": discrete.TrajectoryWiseImportanceSampling,
    "WIS": discrete.SelfNormalizedTIS,
    "PDIS": discrete.PerDecisionImportanceSampling,
    "WPDIS": discrete.SelfNormalizedPDIS,
    "DR": discrete.DoublyRobust,
    "WDR": discrete.SelfNormalizedDR,
    "DM": discrete.DirectMethod,
}
NEED_Q = ("DR", "WDR", "DM")


def padded(job, name, filler):
    """A column with H entries an episode. After its end an episode rests in the extra state S."""
    lengths, horizon = job["lengths"], int(job["horizon"])
    if lengths.min() == horizon:
        return job[name]
    column = np.full(len(lengths) * horizon, filler, dtype=job[name].dtype)
    column[(np.arange(horizon) < lengths[:, None]).ravel()] = job[name]
    return column


def count_model(job):
    """The mean reward (S·A,) and the transition matrix (S·A, S + 1), pooled over steps."""
    from scipy.sparse import csr_matrix

    _, n_states, n_actions = job["policies"].shape
    size = n_states * n_actions
    pairs = job["states"].astype(np.int64, copy=False) * n_actions + job["actions"]
    following = np.roll(job["states"], -1)
    following[job["lengths"].cumsum() - 1] = np.where(
        job["terminated"], n_states, job["final_states"]
    )
    visits = np.maximum(np.bincount(pairs, minlength=size), 1)
    reward = np.bincount(pairs, job["rewards"], size) / visits
    if size * n_states > len(pairs):
        return reward, csr_matrix((1 / visits[pairs], (pairs, following)), (size, n_states + 1))
    moves = np.bincount(pairs * (n_states + 1) + following, minlength=size * (n_states + 1))
    return reward, moves.reshape(size, -1) / visits[:, None]


def fit_q(job, model, policy):
    """Fitted-Q evaluation: (H, S, A)."""
    reward, transition = model
    q = np.empty((int(job["horizon"]), *policy.shape))
    values = np.zeros(len(policy) + 1)
    for table in q[::-1]:
        table[:] = (reward + job["gamma"] * (transition @ values)).reshape(policy.shape)
        values[:-1] = (table * policy).sum(axis=1)
    return q


def estimate(name, job):
    """One value for each policy."""
    horizon, (_, n_states, n_actions) = int(job["horizon"]), job["policies"].shape
    states = padded(job, "states", n_states)
    inputs = {"step_per_trajectory": horizon, "gamma": float(job["gamma"])}
    if name != "DM":
        inputs["action"] = padded(job, "actions", 0)
        inputs["reward"] = padded(job, "rewards", 0.0)
        inputs["pscore"] = padded(job, "action_probs", 1.0)
    if name in NEED_Q:
        model = None if "q" in job else count_model(job)
        places = (states.reshape(-1, horizon) + np.arange(horizon) * (n_states + 1)).ravel()
    values = []
    for policy in job["policies"]:
        resting = np.vstack([policy, np.eye(n_actions)[0]])
        inputs["evaluation_policy_action_dist"] = resting.take(states, axis=0)
        if name in NEED_Q:
            q = np.zeros((horizon, n_states + 1, n_actions))
            q[:, :-1] = job["q"] if model is None else fit_q(job, model, policy)
            inputs["state_action_value_prediction"] = q.reshape(-1, n_actions).take(places, axis=0)
        values.append(float(ESTIMATORS[name]().estimate_policy_value(**inputs)))
    return values


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job")
    parser.add_argument("--estimators", nargs="+", choices=ESTIMATORS, default=list(ESTIMATORS))
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    job = dict(np.load(options.job))
    results = {}
    for name in options.estimators:
        seconds = []
        for _ in range(options.repeats):
            start = time.perf_counter()
            values = estimate(name, job)
            seconds.append(time.perf_counter() - start)
        results[name] = {"values": values, "seconds": min(seconds)}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
