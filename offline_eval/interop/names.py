"""The usual names of columns, and finding them however they are spelt."""

import re
from collections.abc import Iterable

_STATE = "state s obs observation observations states stateidx stateid stateindex currentstate"

# For each role, tiers of names: a later tier counts only where no earlier one is present.
_NAMES = {
    "episode": (
        "episode episodes episodeid episodeidx episodeindex episodenumber episodeno episodenum ep "
        "epid epsid trajectory trajectoryid traj trajid rollout rolloutid",
        "icustayid stayid sessionid session",
        "ptid patientid patient subjectid subject userid user customerid studentid",
        "id",
    ),
    "time": (
        "step steps t timestep stepidx stepindex stepid stepnumber stepno stepnum bloc",
        "time timeidx period stage turn round visit",
        "timestamp datetime charttime",
        "date day hour week month",
    ),
    "state": (_STATE,),
    "action": ("action a act actions actionidx actionid actionindex", "treatment decision"),
    "reward": ("reward r rew rewards", "outcomey outcome"),
    "next_state": (
        "nextstate nextstates nextobs nextobservation nextobservations snext nexts statenext "
        "obsnext newstate newobs sprime s' nextstateidx nextstateid",
    ),
    "prob": (
        "actionprob actionprobs actionprobability behaviorprob behaviourprob loggingprob "
        "behaviorprobability behaviourprobability propensity propensityscore pscore",
        "prob probs probability mu",
    ),
    "log_prob": (
        "logprob logprobs logp actionlogp actionlogprob actionlogprobs logprobability "
        "behaviorlogprob behaviourlogprob logpi",
    ),
    "terminated": ("terminated terminal terminals termination terminations isterminal term",),
    "truncated": ("truncated truncation truncations timeout timeouts trunc censored",),
    "done": ("done dones isdone",),
    "source": ("source behaviorpolicy behaviourpolicy loggingpolicy logger",),
}
ROLES = tuple(_NAMES)


def plain(name: object) -> str:
    """A name without its case, spaces and punctuation."""
    return re.sub(r"[^\w']|_", "", str(name).casefold())


def is_row_number(name: str) -> bool:
    """Whether this is what pandas or R calls the column of row numbers that it writes."""
    return plain(name) in ("", "unnamed0", "index")


def find_columns(role: str, names: Iterable[str]) -> list[str]:
    """The columns with a usual name for `role`, of which there should be one at most."""
    names = list(names)
    for tier in _NAMES[role]:
        if found := [name for name in names if plain(name) in tier.split()]:
            return found
    return []


def find_parts(role: str, names: Iterable[str]) -> list[str]:
    """The columns state_0, state_1… or state_row, state_col… that hold one element between them."""
    stems = {"state": "state|obs|observation", "action": "action"}
    stems["next_state"] = f"next[_. ]?(?:{stems['state']})"
    pattern = re.compile(rf"(?:{stems[role]})(?:[_. ]\w+|[0-9]+|\[[0-9]+\])", re.IGNORECASE)
    taken = {name for tiers in _NAMES.values() for tier in tiers for name in tier.split()}
    return [name for name in names if pattern.fullmatch(name) and plain(name) not in taken]
