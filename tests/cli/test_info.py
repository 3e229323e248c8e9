import pytest
from cli_kit import runner
from logging_kit import leave_journal

import offline_eval as oe


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return runner(capsys, "info")


@pytest.fixture
def path(tmp_path):
    oe.Dataset.from_arrays(
        states=[0, 1, 0, 1, 0, 1],
        actions=[0] * 6,
        rewards=[100, 100, 1, 2, 3, 4],
        lengths=[2, 2, 1, 1],
        terminated=[True, False, False, True],
        n_states=["well", "ill\x1b[2J"],
        n_actions=2,
        horizon=2,
        reward_range=(0, float("inf")),
        notes="first\n\x1b]0;title\x07\x9b\u202esecond\ud800",
    ).save(tmp_path / "log.h5")
    return tmp_path / "log.h5"


def test_json_counts_each_kind_of_ending(path, run):
    played = leave_journal(path.with_name("live.h5"), 3)
    done, live = run("log.h5 live.h5 --json")["logs"]
    expected = {"n_episodes": 4, "n_steps": 6, "terminated": 2, "at_time_limit": 1, "cut_short": 1}
    expected |= {"mean_return": 52.5, "horizon": 2, "reward_range": [0, None], "finished": True}
    assert {name: done[name] for name in expected} == expected
    assert done["sources"] == [{"name": "", "n_episodes": 4, "action_probs": "unknown"}]
    assert (live["finished"], live["env_id"]) == (False, "FrozenLake-v1")
    assert live["n_steps"] == sum(len(actions) for _, actions, *_ in played)


def test_text_from_the_file_reaches_the_terminal_escaped(path, run):
    lines = run("log.h5").split("\n")
    assert all(line.isprintable() for line in lines)
    assert lines[-2].strip() == r"\x1b]0;title\x07\x9b\u202esecond\ud800"
    assert "mean return   52.5 (undiscounted, as logged)" in lines


def test_a_file_that_is_not_a_log(path, run):
    path.write_text("a,b")
    assert run("log.h5", status=1) == "Error: log.h5 is not an HDF5 file\n"
