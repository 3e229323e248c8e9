"""From a CSV of clinicians' episodes, with no action probabilities, to a report.

    pip install ".[tables,plot]" && pip install --no-deps icu-sepsis
    python -m examples.icu_sepsis FOLDER

The patients are simulated by ICU-Sepsis (Choudhary, Gupta and Thomas), a model built from the
MIMIC-III records. It also gives the true values, which a real study would not have.
"""

import sys
from pathlib import Path

import pandas as pd

import offline_eval as oe
from benchmarks import icu_sepsis_model

folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
model, clinicians = icu_sepsis_model.load()

# What a hospital would hand over: one row for each four-hour block of each stay.
stays = oe.collect(model, clinicians, episodes=20_000, seed=0)
pd.DataFrame(
    {
        "icustayid": 200_000 + stay,
        "bloc": step + 1,
        "state": episode.states[step],
        "action": episode.actions[step],
        "reward": episode.rewards[step],  # 1 on leaving alive
        "done": episode.terminated and step == len(episode) - 1,
    }
    for stay, episode in enumerate(stays)
    for step in range(len(episode))
).to_csv(folder / "stays.csv", index=False)

# The study itself.
data = oe.import_dataset(folder / "stays.csv", horizon=60, reward_range=(0, 1))
policies = {
    f"advice followed {share:.0%} of the time": icu_sepsis_model.nudged(model, clinicians, share)
    for share in (0.1, 0.3)
}
print(oe.compare(data, policies))
oe.write_report(data, policies, folder / "report.html", overwrite=True)

print("\nTrue chances of survival")
for name, policy in {"clinicians": clinicians, **policies}.items():
    print(f"{model.value(policy):.4f}  {name}")
