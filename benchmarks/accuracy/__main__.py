"""The accuracy benchmark: error, coverage and false alarms of the default, beside its rivals.

    make accuracy
    python -m benchmarks.accuracy [--runs 200] [--seed 1000] [--only NAME] [--workers 2]

The estimator's constants were developed on seed 0; the default seed draws other MDPs and logs.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import offline_eval as oe
from benchmarks.accuracy.scenarios import cases
from benchmarks.speed.measure import header, row

# All but the default are read for their point estimates alone.
ESTIMATORS = {
    "default": oe.evaluate,
    "pooled": oe.TMIS("all"),
    "per step": oe.TMIS("none"),
    "FQE": oe.TMIS("all", "zero"),
    "textbook": oe.TMIS("none", "zero"),
    "WDR": oe.WDR(pooling="all", folds=1),
}


def pairs_and_alarms(case, n, runs, seed):
    """The paired interval's coverage and width against the unpaired one, and the alarm rates."""
    truth = case.mdp.value(case.target) - case.mdp.value(case.similar)
    rows = []
    for run in range(runs):
        data = oe.collect(case.mdp, case.behavior, n, seed=seed * 1000 + run)
        both = oe.compare(data, {"a": case.target, "b": case.similar})
        low, high = both.difference("a", "b").interval
        unpaired = np.hypot(*(np.ptp(both[name].interval) for name in "ab"))
        *_, stationarity, markov = oe.diagnose(data, case.target).checks
        rows.append(
            [low <= truth <= high, not stationarity.ok, not markov.ok, (high - low) / unpaired]
        )
    return *np.mean(rows, axis=0)[:3].tolist(), float(np.median(rows, axis=0)[3])


def measure(runs, seed, case):
    scenario = {case.name: oe.Scenario(case.mdp, case.behavior, case.target)}
    summary = oe.run_study(scenario, ESTIMATORS, case.sizes, runs, seed).summary
    by_size = {n: {x.estimator: x for x in summary if x.episodes == n} for n in case.sizes}
    return [(n, found, pairs_and_alarms(case, n, runs, seed)) for n, found in by_size.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--only", default="", help="scenarios whose name contains this")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    chosen = [case for case in cases(options.seed) if options.only in case.name]
    with ProcessPoolExecutor(options.workers) as pool:
        measured = pool.map(partial(measure, options.runs, options.seed), chosen)
        results = [(case, *x) for case, own in zip(chosen, measured, strict=True) for x in own]

    print("## RMSE\n")
    header("scenario", "n", "value", *ESTIMATORS, "default ÷ better of pooled, per step")
    gains = []
    for case, n, found, _ in results:
        rmse = {name: found[name].rmse for name in ESTIMATORS}
        against = rmse["default"] / min(rmse["pooled"], rmse["per step"])
        row(case.name, f"{n:,}", found["default"].true_value, *rmse.values(), f"{against:.2f}")
        gains += [rmse["WDR"] / rmse["default"]] * (n in case.headline_sizes)
    if gains:
        mean = np.exp(np.mean(np.log(gains)))
        print(f"\nWDR's RMSE ÷ the default's, geometric mean of {len(gains)} rows: {mean:.2f}")

    print("\n## The default's 95% interval, paired intervals, and alarms\n")
    names = "unseen", "not identified", "coverage", "half-width ÷ RMSE", "paired coverage"
    header("scenario", "n", *names, "paired ÷ unpaired", "stationarity alarm", "Markov alarm")
    for case, n, found, (covered, changing, hidden, narrowing) in results:
        own = found["default"]
        first = [f"{x:.1%}" for x in (own.unseen_share, own.not_identified, own.coverage)]
        middle = f"{own.half_width / own.rmse:.2f}", f"{covered:.1%}", f"{narrowing:.2f}"
        row(case.name, f"{n:,}", *first, *middle, f"{changing:.1%}", f"{hidden:.1%}")


if __name__ == "__main__":
    main()
