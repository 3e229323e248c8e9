"""Minari's times to log FrozenLake and to load it. Run by the interpreter that has Minari.

python minari_side.py FOLDER STEPS
"""

import json
import os
import sys
import time
import warnings

import gymnasium as gym
import minari
from play import play


class Saving(minari.DataCollector):
    def close(self):
        self.create_dataset("lake/random-v0")
        super().close()


def main():
    folder, steps = sys.argv[1], int(sys.argv[2])
    os.environ["MINARI_DATASETS_PATH"] = folder
    warnings.simplefilter("ignore")
    start = time.perf_counter()
    play(Saving(gym.make("FrozenLake-v1")), steps)
    logged = time.perf_counter()
    list(minari.load_dataset("lake/random-v0").iterate_episodes())
    times = {"logging": logged - start, "loading": time.perf_counter() - logged}
    print(json.dumps(times | {"path": os.path.join(folder, "lake", "random-v0")}))


if __name__ == "__main__":
    main()
