"""Check IS, WIS, PDIS, WPDIS, DR and WDR against SCOPE-RL, on the same logs with the same Q.

    python -m benchmarks.scope_rl_agreement --peer-python PATH

PATH is the interpreter of an environment with `pip install scope-rl`, whose old pins keep it out
of ours.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import offline_eval as oe
from offline_eval.data.episodes import concatenate
from offline_eval.envs.random_mdp import random_mdp

TOLERANCE = 1e-8
NAMES = ("IS", "WIS", "PDIS", "WPDIS", "DR", "WDR")
# Horizon, discount, chance of termination, and whether Q changes with the step.
CASES = ((5, 1.0, 0.0, False), (10, 0.9, 0.0, True), (20, 1.0, 0.0, True), (10, 0.95, 0.1, True))


def plain_arrays(data):
    """A log as the keyword arguments of `Dataset.from_arrays`, less its sizes."""
    episodes = concatenate(list(data.blocks()))
    indices = ("states", "actions", "lengths", "final_states")
    arrays = {name: getattr(episodes, name).astype(np.int64) for name in indices}
    return arrays | {
        "rewards": episodes.rewards.astype(np.float64),
        "action_probs": episodes.action_probs,
        "terminated": episodes.terminated,
        "horizon": data.horizon,
    }


def ask_scope_rl(python, job, names, repeats=1):
    """Run peers/scope_rl_side.py on a job: {name: {"values": […], "seconds": …}}."""
    script = Path(__file__).parent / "peers" / "scope_rl_side.py"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "job.npz"
        np.savez(path, **job)
        command = [python, script, path, "--repeats", str(repeats), "--estimators", *names]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"SCOPE-RL failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def differences(python, seed, horizon, gamma, end_prob, per_step):
    """The largest difference of each estimator over three targets."""
    rng = np.random.default_rng(seed)
    mdp = random_mdp(
        6, 3, horizon, reward_std=0.3, reward_offset=-0.4, end_prob=end_prob, seed=seed
    )
    behavior, *targets = rng.dirichlet(np.full(3, 10), (4, 6))
    data = oe.collect(mdp, behavior, 2000, seed=seed)
    q = rng.normal(size=(horizon, 6, 3) if per_step else (6, 3))
    job = plain_arrays(data) | {"policies": targets, "gamma": gamma, "q": q}
    for name, theirs in ask_scope_rl(python, job, NAMES).items():
        estimator = getattr(oe, name)(q=q) if name.endswith("DR") else getattr(oe, name)()
        ours = [estimator.evaluate(data, target, gamma).value for target in targets]
        yield abs(np.subtract(ours, theirs["values"])).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer-python", required=True)
    python = parser.parse_args().peer_python
    print(f"{'largest difference':28}" + "".join(f"{name:>9}" for name in NAMES))
    rows = []
    for seed, case in enumerate(CASES):
        rows.append(list(differences(python, seed, *case)))
        label = f"H = {case[0]}, γ = {case[1]}, {'ragged' if case[2] else 'equal'}"
        print(f"{label:28}" + "".join(f"{each:9.0e}" for each in rows[-1]))
    if not np.max(rows) < TOLERANCE:
        sys.exit(f"the estimates differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
