from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import offline_eval as oe
from offline_eval.data.counts import count, merge_counts

TWO_EPISODES = {
    "states": [0, 1, 2],
    "actions": [1, 0, 1],
    "rewards": [0.5, -1, 2],
    "lengths": [2, 1],
    "terminated": [True, False],
    "final_states": [2, None],
    "action_probs": [0.5, 0.25, 1],
    "n_states": 3,
    "n_actions": 2,
}


def arbitrary(seed, n_states=3, episodes=40, offset=0.0):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 6, episodes)
    return oe.Dataset.from_arrays(
        states=rng.integers(min(n_states, 3), size=lengths.sum()),
        actions=rng.integers(2, size=lengths.sum()),
        rewards=offset + rng.normal(size=lengths.sum()),
        lengths=lengths,
        terminated=rng.random(episodes) < 0.5,
        final_states=rng.integers(-1, 3, episodes),
        n_states=n_states,
        n_actions=2,
    )


def fingerprints(data):
    return Counter((*episode.states, *episode.rewards, episode.terminated) for episode in data)


def test_iteration_gives_back_the_episodes():
    first, second = data = oe.Dataset.from_arrays(**TWO_EPISODES)
    assert (data.n_episodes, data.n_steps) == (2, 3)
    assert (first.states.tolist(), second.states.tolist()) == ([0, 1, 2], [2, -1])
    assert (first.actions.tolist(), first.rewards.tolist()) == ([1, 0], [0.5, -1])
    assert first.action_probs.tolist() == [0.5, 0.25]
    assert (first.terminated, second.terminated) == (True, False)


def test_changing_the_arrays_afterwards_does_not_change_the_log():
    states, rewards = np.array([0, 1, 2], dtype=np.uint8), np.array([0.5, -1, 2])
    data = oe.Dataset.from_arrays(**TWO_EPISODES | {"states": states, "rewards": rewards})
    before = fingerprints(data)
    states[:], rewards[:] = 0, 0
    assert fingerprints(data) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"states": [0, 3, 0]}, "states has 3 at step 1 of episode 0.*from 0 to 2"),
        ({"states": [0, 1, 0.5]}, r"states has 0\.5 at step 0 of episode 1"),
        ({"actions": [0, -1, 0]}, "actions has -1"),
        ({"rewards": [0, np.nan, 0]}, "rewards has nan.*finite"),
        ({"rewards": [0, np.inf, 0]}, "rewards has inf"),
        ({"rewards": [0, "much", 0]}, "rewards must be a flat array of numbers"),
        ({"reward_range": (-1, 1)}, r"rewards has 2\.0.*reward_range"),
        ({"reward_range": (1, 0)}, r"reward_range must be \(lowest, highest\)"),
        ({"action_probs": [0.5, 0, 1]}, r"action_probs has 0\.0"),
        ({"action_probs": [0.5, np.nan, 1]}, "action_probs has nan"),
        ({"action_probs": [-0.7, -0.7, 0]}, "log-probabilities"),
        ({"behavior_policy": [[1, 0]] * 3}, "action 1 in state 0.*probability 0"),
        ({"lengths": [2, 2]}, "needs one entry per step.*4 in all"),
        ({"lengths": [3, 0]}, "lengths has 0 at episode 1"),
        ({"horizon": 1}, r"horizon is 1\) has 2"),
        ({"terminated": [True]}, "terminated needs one entry per episode"),
        ({"final_states": [3, 0]}, "final_states has 3"),
        ({"lengths": []}, "empty"),
        ({"n_states": 10**9}, "above the limit"),
    ],
)
def test_bad_arrays_are_refused_with_the_place_and_the_value(change, message):
    with pytest.raises(oe.InputError, match=message):
        oe.Dataset.from_arrays(**TWO_EPISODES | change)


@given(st.integers(0, 1000), st.sampled_from([3, 5000]), st.sampled_from([0, 1e9]))
def test_counts_equal_a_plain_tally_however_the_log_is_cut_up(seed, n_states, offset):
    data = arbitrary(seed, n_states, offset=offset)
    rewards = defaultdict(list)
    for episode in data:
        for t, (s, a, r) in enumerate(zip(episode.states, episode.actions, episode.rewards)):  # noqa: B905
            following = episode.states[t + 1] if episode.states[t + 1] >= 0 else n_states + 1
            ends = episode.terminated and t == len(episode) - 1
            rewards[t, 2 * s + a, n_states if ends else following].append(r)
    expected = [rewards[key] for key in sorted(rewards)]
    pieces = [count(piece, n_states, 2)[0] for piece in data.parts[0].pieces(20)]
    for counts in (data.counts(), merge_counts(pieces), merge_counts(data.fold_counts(3))):
        keys = zip(counts.step, counts.pair, counts.successor, strict=True)
        assert list(keys) == sorted(rewards)
        assert counts.tally.visits.tolist() == [len(x) for x in expected]
        assert counts.tally.mean == pytest.approx([np.mean(x) for x in expected], abs=1e-6)
        scatter = [len(x) * np.var(x) for x in expected]
        assert counts.tally.scatter == pytest.approx(scatter, abs=1e-5)


def test_work_is_merged_in_order_over_many_parts():
    data = arbitrary(0, episodes=300)
    many = oe.Dataset(data.metadata, list(data.parts[0].pieces(10)))
    order = many.reduce(lambda block: [block.first], lambda lists: [x for y in lists for x in y])
    assert order == [part.first for part in many.parts]


def test_a_split_deals_every_episode_to_one_side():
    data = arbitrary(1)
    first, rest = data.split(0.3, seed=5)
    assert (first.n_episodes, rest.n_episodes) == (12, 28)
    assert fingerprints(first) + fingerprints(rest) == fingerprints(data)
    assert fingerprints(data.split(0.3, seed=6)[0]) != fingerprints(first)
    with pytest.raises(oe.InputError, match="leaves one side empty"):
        data.split(0.001)


def test_merged_logs_keep_each_episodes_source_and_probabilities():
    bare = TWO_EPISODES | {"action_probs": None}
    tabled = bare | {"behavior_policy": np.tile([0.1, 0.9], (3, 1))}
    logs = [oe.Dataset.from_arrays(**arrays) for arrays in (TWO_EPISODES, bare, tabled)]
    firsts = list(oe.Dataset.merge(logs))[::2]
    assert [episode.source for episode in firsts] == [0, 1, 2]
    assert firsts[1].action_probs is None
    assert [firsts[i].action_probs.tolist() for i in (0, 2)] == [[0.5, 0.25], [0.9, 0.1]]


def test_logs_of_different_tasks_are_not_merged():
    with pytest.raises(oe.InputError, match="different state spaces"):
        oe.Dataset.merge([arbitrary(0), arbitrary(0, n_states=4)])
    with pytest.raises(oe.InputError, match=r"time limit of 2 steps.*episode of 5"):
        oe.Dataset.merge([arbitrary(0), oe.Dataset.from_arrays(**TWO_EPISODES, horizon=2)])
