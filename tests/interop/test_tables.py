import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import offline_eval as oe
from offline_eval.tabular.spaces import Labels, Range

CSV = """episode,step,state,action,reward,next_state,terminated,action_prob
0,0,0,1,0.5,1,0,0.25
0,1,1,0,0,2,0,0.75
0,2,2,1,1,3,1,0.25
1,0,0,0,-1.5,2,0,0.75
1,1,2,1,2,0,0,0.25
2,0,1,1,0,3,1,0.25
"""
EPISODES = [
    ([0, 1, 2, 3], [1, 0, 1], [0.5, 0, 1], True),
    ([0, 2, 0], [0, 1], [-1.5, 2], False),
    ([1, 3], [1], [0], True),
]
WITHOUT_FINALS = [([*states[:-1], None], *rest) for states, *rest in EPISODES]


@pytest.fixture
def frame():
    return pd.read_csv(io.StringIO(CSV))


@pytest.fixture
def from_text(tmp_path):
    def read(text, **options):
        (tmp_path / "log.csv").write_text(text, encoding="utf-8", newline="")
        return oe.import_dataset(tmp_path / "log.csv", **options)

    return read


def episodes(data):
    states, actions = data.metadata.states, data.metadata.actions
    return [
        (
            [None if state < 0 else states.element(state) for state in episode.states],
            list(map(actions.element, episode.actions)),
            episode.rewards.tolist(),
            episode.terminated,
        )
        for episode in data
    ]


def days(frame):
    return pd.Timestamp("2024-03-12") + pd.to_timedelta(frame.episode * 5 + frame.step, "D")


SAME_TABLE = {
    "shuffled": lambda f: f.sample(frac=1, random_state=1),
    "names": lambda f: f.set_axis(
        ["pt_id", "Time", "State_idx", "ACTION", " Reward", "Next State", "done", "pscore"], axis=1
    ),
    "from one": lambda f: f.assign(step=f.step + 1),
    "hours": lambda f: f.assign(step=f.step * 4 + 2)[::-1],
    "run's clock": lambda f: f.assign(step=range(6))[::-1],
    "dates": lambda f: f.assign(step=days(f))[::-1],
    "day first": lambda f: f.assign(step=days(f).dt.strftime("%d/%m/%Y %H:%M"))[::-1],
    "month names": lambda f: f.assign(step=days(f).dt.strftime("%d %b %Y"))[::-1],
    "text ids": lambda f: f.assign(episode=f.episode.map({0: "7", 1: "007", 2: "p"})),
    "long ids": lambda f: f.assign(episode=f.episode + 2**60),
    "floats": lambda f: f.astype(float),
    "booleans": lambda f: f.astype({"terminated": bool, "action": bool}),
    "yes": lambda f: f.assign(terminated=f.terminated.map({0: "No", 1: "Yes"})),
    "categories": lambda f: f.astype("category"),
    "no time": lambda f: f.drop(columns="step"),
    "no ids": lambda f: f.drop(columns="episode"),
    "flags only": lambda f: f.drop(columns=["episode", "step"]).assign(timeout=f.index == 4),
    "done and timeout": lambda f: f.drop(columns="terminated").assign(
        done=f.index.isin([2, 4, 5]), timeout=f.index == 4
    ),
    "logarithms": lambda f: f.assign(log_prob=np.log(f.pop("action_prob"))),
}


@pytest.mark.parametrize("change", SAME_TABLE)
def test_one_table_in_many_forms(frame, from_text, tmp_path, change):
    changed = SAME_TABLE[change](frame)
    changed.to_parquet(tmp_path / "log.parquet")
    sources = changed, tmp_path / "log.parquet"
    for data in *map(oe.import_dataset, sources), from_text(changed.to_csv()):
        assert episodes(data) == EPISODES
        probs = np.concatenate([episode.action_probs for episode in data])
        np.testing.assert_allclose(probs, [0.25, 0.75, 0.25, 0.75, 0.25, 0.25])
        assert data.metadata.states == Range(4, inferred=True)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace(",", "\t"),
        CSV.replace(",", ";").replace(".", ","),
        CSV.replace(",", ", "),
        "Trial 4,,,,,,,\n\n" + CSV + ",,,,,,,\n\n",
        CSV.replace("\n1,0", "\n\n1,0").replace("0.25", "25%"),
    ],
    ids=["windows", "tabs", "german", "spaces", "title", "typed"],
)
def test_as_spreadsheets_save_it(from_text, text):
    assert episodes(from_text(text)) == EPISODES


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0,1,1,0,0,2,0,0.75\n", "", "row 3: 'step' is '2', which leaves a gap"),
        ("0,0,0,1,0.5,1,0,0.25\n", "", "row 2: 'step' is '1', which begins its episode"),
        ("0,2,2", "0,1,2", "row 4: 'step' is '1', which its episode already has at row 3"),
        ("-1.5", "oops", "row 5: 'reward' is 'oops', which is not a number"),
        ("-1.5", '"1,500"', "row 5: 'reward' is '1,500', which is not a number"),
        ("-1.5", "", "row 5: 'reward' is empty"),
        ("-1.5", "inf", "row 5: 'reward' is 'inf', which is not a finite"),
        ("-1.5", "-1,5", "row 5 has 9 cells, but the header has 8"),
        ("2,0,1,1", "\n2,0,1O,1", "row 8: 'state' is '1O', which is not a whole number"),
        ("2,0,1,1", "2,0,NA,1", "row 7: 'state' is 'NA', which is missing"),
        ("2,0,1,1", "2,0,1,", "row 7: 'action' is empty"),
        ("2,0,1,1", ",0,1,1", "row 7: 'episode' is empty"),
        ("0,1,1,0,0,2,0", "0,1,1,0,0,2,1", "row 3: .* further steps follow"),
        ("0,1,1,0,0,2,0", "0,1,1,0,0,2,2", "row 3: .* neither true"),
        ("0,1,1,0,0,2", "0,1,1,0,0,1", "row 3: the next state is '1', but .* from '2' in row 4"),
        ("0,1,1,0,0", "0,1,1,-1,0", "row 3: .* marks padding, but its episode goes on"),
        ("1,1,2,1,2", "1,1,2,-1,2", "row 6: 'reward' is '2', which would be lost"),
        ("2,0,0.75\n0", "2,0,-0.29\n0", "row 3: .* --column log_prob=NAME"),
        ("reward", "gain", "no column for the reward .* --column reward=NAME"),
        ("action_prob", "Reward", "both 'reward' and 'Reward'"),
        (CSV[CSV.index("\n") :], "\n", "holds no step"),
    ],
)
def test_faults_name_their_row(from_text, old, new, message):
    with pytest.raises(oe.InputError, match=message):
        from_text(CSV.replace(old, new))


def test_declared_limits_are_kept_and_checked(from_text):
    data = from_text(CSV, horizon=5, reward_range=(-2, 2), state_space=9)
    assert (data.horizon, data.reward_range, data.metadata.states) == (5, (-2, 2), Range(9))
    for options, message in [
        ({"horizon": 2}, "row 4: its episode outlasts the horizon, 2"),
        ({"reward_range": (0, 2)}, "row 5: 'reward' is '-1.5', which is outside"),
        ({"state_space": 2}, r"row 4: the state '2' is not in Discrete\(2\)"),
        ({"columns": {"stat": "x"}}, "'stat' is not a role"),
    ]:
        with pytest.raises(oe.InputError, match=message):
            from_text(CSV, **options)


def test_end_flags_are_asked_for_only_where_they_matter(frame):
    bare = frame.drop(columns="terminated")
    with pytest.raises(oe.InputError, match=r"2 of its 3 episodes stop before step 3.*--ends"):
        oe.import_dataset(bare)
    assert [e.terminated for e in oe.import_dataset(bare, ends="terminated")] == [True] * 3
    assert [e.terminated for e in oe.import_dataset(bare, ends="cut")] == [False] * 3
    even = bare[(bare.step < 2) & (bare.episode < 2)]
    assert oe.import_dataset(even).n_steps == 4
    with pytest.raises(oe.InputError, match="stop before step 5"):
        oe.import_dataset(even, horizon=5)


def test_padding_and_closing_rows(frame):
    steps = frame.drop(columns=["next_state", "action_prob"])
    filler = {"episode": [1, 2, 2], "step": [2, 1, 2], "action": -1, "reward": 0, "terminated": 1}
    padded = pd.concat([steps, pd.DataFrame({**filler, "state": 0})])
    assert episodes(oe.import_dataset(padded)) == WITHOUT_FINALS
    closing = {"episode": [0, 1, 2], "step": [3, 2, 1], "state": [3, 0, 3], "terminated": [1, 0, 1]}
    closed = pd.concat([steps.assign(terminated=0), pd.DataFrame(closing)])
    assert episodes(oe.import_dataset(closed)) == EPISODES
    signed = oe.import_dataset(frame.assign(action=frame.action * 2 - 1), padding=False)
    assert (signed.n_steps, signed.metadata.actions.labels) == (6, ("-1", "1"))


def test_clinical_table_with_no_ids(from_text):
    text = "bloc,state,action,outcome_y\n1,0,0,{0}\n2,1,1,1\n1,2,0,0\n2,0,1,0\n"
    expected = [([0, 1, None], [0, 1], [0, 1], False), ([2, 0, None], [0, 1], [0, 0], False)]
    assert episodes(from_text(text.format(0))) == expected
    with pytest.raises(oe.InputError, match="would be earned at every step"):
        from_text(text.format(1))


def test_order_is_never_guessed(frame):
    with pytest.raises(oe.InputError, match="each row has its own id"):
        oe.import_dataset(frame.drop(columns="episode").assign(id=range(6)))
    with pytest.raises(oe.InputError, match="--column time=NAME"):
        oe.import_dataset(frame.drop(columns=["step", "next_state"]).iloc[[0, 3, 1, 2, 4, 5]])
    with pytest.raises(oe.InputError, match="day or the month first"):
        oe.import_dataset(frame.assign(step=[f"0{3 - t}/0{t + 1}/2024" for t in frame.step]))
    visits = frame.assign(step=frame.step**2)
    with pytest.raises(oe.InputError, match="--uneven"):
        oe.import_dataset(visits)
    assert episodes(oe.import_dataset(visits[::-1], uneven=True)) == EPISODES


def test_labels_and_several_columns(from_text):
    text = "id,t,hr,bp,drug,r\na,0,low,1,None,1\na,1,high,2,NaCl,0\n"
    data = from_text(text, columns={"state": ["HR", "bp"], "action": "drug"})
    assert episodes(data) == [(["(low, 1)", "(high, 2)", None], ["None", "NaCl"], [1, 0], False)]
    assert data.metadata.states == Labels(("(high, 2)", "(low, 1)"), ("hr", "bp"))
    for slip in "Low", "low.", "ｌｏｗ", "low\u200b":
        with pytest.raises(oe.InputError, match=r"row 3: 'hr' is .* spelt 'low'"):
            from_text(text.replace("high", slip), columns={"state": "hr", "action": "drug"})


@pytest.mark.parametrize("cells", [[(3, True), (4, False)], [[3, 1], [4, 0]], [(3, 1.0), (4, 0.0)]])
def test_tuples_in_a_frame(cells):
    frame = pd.DataFrame({"episode": 0, "obs": cells, "action": 0, "reward": 0})
    assert oe.import_dataset(frame).metadata.states.labels == ("(3, 1)", "(4, 0)")


def test_continuous_states_are_refused():
    states = np.random.default_rng(0).normal(size=99)
    with pytest.raises(oe.InputError, match="bin continuous values"):
        oe.import_dataset(pd.DataFrame({"episode": 0, "state": states, "action": 0, "reward": 0}))


def test_sources_may_differ_in_having_probabilities(frame):
    frame["source"] = frame.episode.map({0: "old", 1: "new", 2: "old"})
    frame.loc[frame.episode == 1, "action_prob"] = np.nan
    data = oe.import_dataset(frame)
    assert [(s.name, s.logged_probs) for s in data.metadata.sources] == [
        ("old", True),
        ("new", False),
    ]
    assert [episode.source for episode in data] == [0, 1, 0]
    frame.loc[1, "source"] = "new"
    with pytest.raises(oe.InputError, match="row 1: 'source' is 'new', which changes"):
        oe.import_dataset(frame)


def test_tables_merge_by_label(frame):
    names = dict(enumerate("dcba"))
    named = frame.assign(state=frame.state.map(names), next_state=frame.next_state.map(names))
    for table in frame, named:
        logs = [oe.import_dataset(table[table.episode == index]) for index in (1, 2, 0)]
        whole = episodes(oe.import_dataset(table))
        assert episodes(oe.Dataset.merge(logs)) == [whole[1], whole[2], whole[0]]
    for other in named, frame.assign(state=frame.state + 5, next_state=frame.next_state + 5):
        with pytest.raises(oe.InputError, match="different state spaces"):
            oe.Dataset.merge([oe.import_dataset(frame, state_space=4), oe.import_dataset(other)])


LABEL = st.text("=+-@'\",;\n aé1", min_size=1, max_size=4).map(lambda text: text.strip() + "x")


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(LABEL, min_size=2, max_size=4, unique=True))
def test_any_label_survives_csv_and_is_never_a_formula(tmp_path_factory, labels):
    path, order = tmp_path_factory.getbasetemp() / "labels.csv", np.arange(len(labels))
    data = oe.Dataset.from_arrays(
        states=order,
        actions=order[::-1],
        rewards=order / 3,
        lengths=[len(labels)],
        terminated=[True],
        n_states=labels,
        n_actions=labels,
    )
    oe.export_dataset(data, path, overwrite=True)
    assert episodes(oe.import_dataset(path)) == episodes(data)
    with path.open(encoding="utf-8", newline="") as stream:
        assert not any(cell.startswith(tuple("=+-@")) for row in csv.reader(stream) for cell in row)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.booleans(), st.integers(0, 9999), st.binary(max_size=2) | st.sampled_from([b'"', b"-"]))
def test_damage_never_ends_in_a_traceback(tmp_path_factory, as_parquet, place, patch):
    path = tmp_path_factory.getbasetemp() / "damaged"
    data = pd.read_csv(io.StringIO(CSV)).to_parquet() if as_parquet else CSV.encode()
    place %= len(data)
    path.write_bytes(data[:place] + patch + data[place + 1 :])
    try:
        outcome = oe.import_dataset(path).n_steps in (5, 6)
    except oe.InputError as error:
        outcome = str(path) in str(error)
    assert outcome
