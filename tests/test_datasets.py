"""The example logs agree with their README and with the script that makes them."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import offline_eval as oe

FOLDER = Path(__file__).parents[1] / "datasets"
README = (FOLDER / "README.md").read_text(encoding="utf-8").replace("−", "-")
VALUES = dict(re.findall(r"`(\S+\.npy)` \|.*\| (\S+) \|", README))


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.npy")), ids=lambda path: path.stem)
def test_each_log_recovers_the_stated_values(path):
    data = oe.load_dataset(FOLDER / f"{path.stem.partition('-')[0]}.h5")
    result = oe.TMIS().evaluate(data, oe.load_policy(path), confidence=0.999)
    assert result.interval[0] < float(VALUES[path.name]) < result.interval[1]


def test_the_script_remakes_the_files(tmp_path):
    command = [sys.executable, FOLDER / "make.py", tmp_path]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert dict(re.findall(r"(\S+\.npy) has the exact value (\S+)", printed)) == VALUES
    for name in VALUES:
        np.testing.assert_array_equal(np.load(tmp_path / name), np.load(FOLDER / name))
    for path in FOLDER.glob("*.h5"):
        kept, remade = (next(oe.load_dataset(p).blocks()) for p in (path, tmp_path / path.name))
        np.testing.assert_array_equal(kept.states, remade.states)
