"""Files that released versions wrote. Every later version must read them: never remake them.

version-1.h5 holds the first two episodes below. version-1.h5.journal is that of a logger which
was appending the third, and had written part of a fourth.
"""

import shutil
from pathlib import Path

import pytest
from logging_kit import contents, lake

import offline_eval as oe

RELEASED = Path(__file__).parent / "released"
EPISODES = [
    ([0, 4, 8, 9, 13, 14, 15], [1, 1, 2, 1, 2, 2], [0, 0, 0, 0, 0, 1], True),
    ([0, 1], [2], [0], False),
    ([0, 1, 5], [2, 1], [0, 0], True),
]
PROBS = [[0.2, 0.2, 0.3, 0.2, 0.3, 0.3], [0.3], [0.5, 0.125]]


@pytest.mark.parametrize(("pattern", "count"), [("version-1.h5", 2), ("version-1.h5*", 3)])
def test_version_1(tmp_path, pattern, count):
    for file in RELEASED.glob(pattern):
        shutil.copy(file, tmp_path)
    path = tmp_path / "version-1.h5"
    data = oe.load_dataset(path)
    assert contents(data) == EPISODES[:count]
    assert [episode.action_probs.tolist() for episode in data] == PROBS[:count]
    assert (data.n_states, data.n_actions, data.horizon, data.reward_range) == (16, 4, 100, (0, 1))
    assert (data.metadata.env_id, data.metadata.notes) == ("FrozenLake-v1", "ε " * 1000)
    oe.EpisodeLogger(lake(is_slippery=False), path, append=True).close()
    assert contents(path) == EPISODES[:count]
