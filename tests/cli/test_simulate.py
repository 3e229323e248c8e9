import pytest
from cli_kit import runner

import offline_eval as oe
from offline_eval.cli.options import parse_env_options


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return runner(capsys)


@pytest.mark.parametrize(
    ("arguments", "value"),
    [
        ("FrozenLake-v1", 0.744190),
        ("FrozenLake-v1 --epsilon 1", 0.013940),
        ("FrozenLake-v1 --option is_slippery=False --gamma 0.5", 0.5**5),
        ("Taxi-v4 --option is_rainy=true", 3.954575),
        ("CliffWalking-v1 --horizon 100", -13),
        ("OfflineEval/ModelFail-v0 --policy target", -0.76),
    ],
)
def test_solve_prints_the_known_value(run, arguments, value):
    assert run(f"solve {arguments} --json")["value"] == pytest.approx(value, abs=1e-6)


def test_a_solved_policy_is_saved_and_logged(run):
    assert "0.74419" in run("solve FrozenLake-v1 --out best.npy")
    assert oe.load_policy("best.npy").horizon == 100
    value = run("solve FrozenLake-v1 --stationary --epsilon 0.4 --out mu.npy --json")["value"]
    assert oe.load_policy("mu.npy").probs.shape == (16, 4)
    assert "3,000 episodes" in run(
        "collect FrozenLake-v1 --policy mu.npy --episodes 3000 --seed 0 --out lake.h5"
    )
    wins = sum(episode.rewards.sum() for episode in oe.load_dataset("lake.h5"))
    assert abs(wins / 3000 - value) < 4 * (value * (1 - value) / 3000) ** 0.5


@pytest.mark.parametrize(("flag", "first"), [("", 0.5), ("--policy behavior", 0.8)])
def test_collect_knows_the_uniform_and_the_usual_policy(run, flag, first):
    command = f"collect OfflineEval/Graph-v0 {flag} --option horizon=3 --episodes 4 --out g.h5"
    assert run(f"{command} --json")["steps"] == 12
    assert oe.load_dataset("g.h5").metadata.sources[0].policy.probs[0, 0] == first
    assert "already exists" in run(command, status=1)


def test_envs_lists_sizes_and_options(run):
    listed = {row["id"]: row for row in run("envs --json")["envs"]}
    assert listed["Blackjack-v1"]["states"] == 704
    assert listed["OfflineEval/ModelWin-v0"]["horizon"] == 20
    assert "branching" in listed["OfflineEval/RandomMDP-v0"]["options"]
    assert ["Blackjack-v1", "704", "2", "none"] in map(str.split, run("envs").splitlines())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("solve CliffWalking-v1", "give a horizon (--horizon)"),
        ("solve Blackjack-v1", "no transition table"),
        ("solve FrozenLake-v1 --epsilon 2", "epsilon must be a number from 0 to 1, not 2.0"),
        ("solve FrozenLake-v1 --epsilon 0.1 --policy uniform", "not a --policy"),
        ("solve FrozenLake-v1 --option slippery=true", "unexpected keyword argument 'slippery'"),
        ("solve FrozenLake-v1 --option is_slippery", "takes KEY=VALUE, not 'is_slippery'"),
        ("solve FrozenLake-v1 --option is_slippery=no", "true, false"),
        ("solve FrozenLake-v1 --option a=1 --option a=2", "--option a is given twice"),
        ("collect FrozenLake-v1 --policy behavior --out x.h5", "has no usual behavior policy"),
        ("collect FrozenLake-v1 --policy none.npy --out x.h5", "none.npy"),
    ],
)
def test_a_mistake_gets_one_message(run, command, message):
    assert message in run(command, status=1)


def test_option_values_are_json_or_text():
    pairs = ["a=False", "b=0.5", "c=8x8", 'd=["SF", "FG"]', "e=None", "f=x=y"]
    expected = {"a": False, "b": 0.5, "c": "8x8", "d": ["SF", "FG"], "e": None, "f": "x=y"}
    assert parse_env_options(pairs) == expected
