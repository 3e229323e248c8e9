"""A log of episodes, in memory or on disk, and the one way to stream work over it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from offline_eval.arrays import Ints
from offline_eval.data import hdf5
from offline_eval.data.checks import check_episodes
from offline_eval.data.counts import Counts, count, merge_counts
from offline_eval.data.episodes import Episode, Episodes, concatenate
from offline_eval.data.execution import run_tasks
from offline_eval.data.metadata import Metadata, Source, combine
from offline_eval.data.parts import PART_STEPS, Part, SelectedPart, ShiftedPart, with_table_probs
from offline_eval.data.relabelling import share_spaces
from offline_eval.errors import InputError, check_fraction
from offline_eval.files import PathLike
from offline_eval.progress import progress_bar
from offline_eval.tabular.alignment import align
from offline_eval.tabular.policy import PolicyLike, as_policy
from offline_eval.tabular.spaces import SpaceLike, as_space

if TYPE_CHECKING:
    from distributed import Client

Result = TypeVar("Result")
Survey = tuple[list[Counts], Episodes]

# The checks that need whole episodes look at about this many steps, however long the log.
SAMPLE_STEPS = 1 << 16


class Dataset:
    """Logged episodes. It never changes, so whatever is computed from it is computed once.

    Get one from `load_dataset`, `collect` or `Dataset.from_arrays`.
    """

    def __init__(self, metadata: Metadata, parts: Sequence[Part]) -> None:
        if not parts:
            raise InputError("the log is empty: it holds no episode")
        self.metadata = metadata
        self.parts = tuple(parts)
        self.client: Client | None = None
        endings = [part.endings for part in parts]
        # (L + 1, 2): how many episodes of each length did not, and did, terminate.
        self.endings: Ints = np.zeros((max(map(len, endings)), 2), dtype=np.int64)
        for own in endings:
            self.endings[: len(own)] += own
        self._firsts = np.cumsum([0, *(own.sum() for own in endings)]).tolist()
        self._cache: dict[Hashable, Any] = {}

    @classmethod
    def from_arrays(
        cls,
        *,
        states: ArrayLike,
        actions: ArrayLike,
        rewards: ArrayLike,
        lengths: ArrayLike,
        terminated: ArrayLike,
        n_states: SpaceLike,
        n_actions: SpaceLike,
        final_states: ArrayLike | None = None,
        action_probs: ArrayLike | None = None,
        horizon: int | None = None,
        reward_range: tuple[float, float] | None = None,
        behavior_policy: PolicyLike | None = None,
        notes: str = "",
    ) -> Dataset:
        """Build a log from flat arrays of indices, episode after episode. They are copied.

        `states`, `actions`, `rewards` and `action_probs` have one entry a step; `lengths`,
        `terminated` and `final_states` (None or −1 where unknown) have one an episode.
        `n_states` and `n_actions` may be counts, Gymnasium spaces or lists of labels.
        """
        observed, acted = as_space(n_states), as_space(n_actions)
        table = None
        if behavior_policy is not None:
            table = align(as_policy(behavior_policy), observed, acted)
        source = Source(policy=table, logged_probs=action_probs is not None)
        metadata = Metadata(observed, acted, horizon, reward_range, notes=notes, sources=(source,))
        episodes = check_episodes(
            metadata,
            states=states,
            actions=actions,
            rewards=rewards,
            lengths=lengths,
            terminated=terminated,
            final_states=final_states,
            action_probs=action_probs,
            copy=True,
        )
        if table is not None:
            table.check_covers(int(episodes.lengths.max()))
            with_table_probs(episodes, (Source(policy=table),))  # Refuses a table that is wrong.
        return cls.from_episodes(metadata, episodes)

    @classmethod
    def from_episodes(cls, metadata: Metadata, episodes: Episodes) -> Dataset:
        """Wrap episodes that have passed `check_episodes`, or that are right by construction."""
        return cls(metadata, list(episodes.pieces(PART_STEPS)))

    @classmethod
    def merge(cls, logs: Sequence[Dataset]) -> Dataset:
        """Several logs of one environment as one. Each episode keeps its source."""
        if len(logs) == 1:
            return logs[0]
        if not logs:
            raise InputError("there is no log to merge")
        logs = [cls(*log) for log in share_spaces([(log.metadata, log.parts) for log in logs])]
        parts: list[Part] = []
        earlier = 0
        for log in logs:
            parts += (ShiftedPart(part, earlier) for part in log.parts)
            earlier += len(log.metadata.sources)
        merged = cls(combine([log.metadata for log in logs]), parts)
        if merged.longest > (merged.horizon or merged.longest):
            raise InputError(
                f"one log has a time limit of {merged.horizon} steps, and another has an episode "
                f"of {merged.longest}"
            )
        return merged

    @property
    def n_episodes(self) -> int:
        return int(self._firsts[-1])

    @property
    def n_steps(self) -> int:
        return int(self.endings.sum(axis=1) @ np.arange(len(self.endings)))

    @property
    def longest(self) -> int:
        """The length of the longest episode."""
        return len(self.endings) - 1

    @property
    def n_states(self) -> int:
        return self.metadata.states.size

    @property
    def n_actions(self) -> int:
        return self.metadata.actions.size

    @property
    def horizon(self) -> int | None:
        """The time limit that the log records."""
        return self.metadata.horizon

    @property
    def reward_range(self) -> tuple[float, float] | None:
        return self.metadata.reward_range

    @property
    def has_action_probs(self) -> bool:
        """Whether every step's action probability is known, from the log or a policy table."""
        return all(source.has_probs for source in self.metadata.sources)

    def __len__(self) -> int:
        return self.n_episodes

    def __iter__(self) -> Iterator[Episode]:
        for block in self.blocks():
            yield from block

    def __repr__(self) -> str:
        return (
            f"Dataset({self.n_episodes:,} episodes, {self.n_steps:,} steps, "
            f"{self.n_states:,} states, {self.n_actions:,} actions, horizon {self.horizon})"
        )

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the log as one HDF5 file."""
        hdf5.write(path, self.metadata, self.parts, overwrite=overwrite)

    def split(self, fraction: float = 0.5, *, seed: int = 0) -> tuple[Dataset, Dataset]:
        """Deal the episodes at random into `fraction` of them and the rest.

        A policy that was learnt from a log looks too good on it: learn on one part, and
        evaluate on the other.
        """
        wanted = round(check_fraction("fraction", fraction, closed=False) * self.n_episodes)
        if not 0 < wanted < self.n_episodes:
            raise InputError(f"{fraction} of {self.n_episodes} episodes leaves one side empty")
        rng = np.random.default_rng(seed)
        sizes = np.diff(self._firsts)
        quotas = np.diff(np.round(np.array(self._firsts) * wanted / self.n_episodes))
        dealt = [rng.permutation(n) < quota for n, quota in zip(sizes, quotas, strict=True)]
        first, rest = ([np.flatnonzero(own == side) for own in dealt] for side in (True, False))
        return self._select(first), self._select(rest)

    def resample(self, rng: np.random.Generator) -> Dataset:
        """As many episodes, drawn with replacement."""
        sizes = np.diff(self._firsts)
        quotas = rng.multinomial(self.n_episodes, sizes / self.n_episodes)
        return self._select([np.sort(x) for x in map(rng.integers, 0 * sizes, sizes, quotas)])

    def _select(self, chosen: Sequence[Ints]) -> Dataset:
        """The episodes at these positions of each part."""
        pairs = zip(self.parts, chosen, strict=True)
        return Dataset(self.metadata, [SelectedPart.of(*pair) for pair in pairs if len(pair[1])])

    def blocks(self, with_probs: bool = True) -> Iterator[Episodes]:
        """Read the parts one after another."""
        for task in zip(self.parts, self._firsts, strict=False):
            yield _read(self.metadata.sources, with_probs, *task)

    def reduce(
        self,
        work: Callable[[Episodes], Result],
        merge: Callable[[list[Result]], Result],
        *,
        with_probs: bool = False,
    ) -> Result:
        """Apply `work` to each part, here or on the cluster, and `merge` the results in order."""
        job = partial(_work_on, work, self.metadata.sources if with_probs else (), with_probs)
        tasks = list(zip(self.parts, self._firsts, strict=False))
        pending: list[list[Result]] = [[]]
        with progress_bar("Reading", len(tasks), "parts") as advance:
            for result in run_tasks(job, tasks, self.client):
                # Merging like with like, as a counter carries, keeps time and memory near linear.
                pending[0].append(result)
                for level, results in enumerate(pending):
                    if len(results) == 4:
                        if level + 1 == len(pending):
                            pending.append([])
                        pending[level + 1].append(merge(results))
                        pending[level] = []
                advance(1)
        return merge([result for results in reversed(pending) for result in results])

    def counts(self) -> Counts:
        """Visits and reward moments for each observed (t, s, a, s')."""
        return self.cached("counts", lambda: self._survey(1)[0][0])

    def fold_counts(self, folds: int) -> list[Counts]:
        """The counts of each of `Episodes.folds`."""
        return self._survey(folds)[0]

    def excerpt(self) -> Episodes:
        """A bounded sample without action probabilities, which comes free with the counts."""
        return self.cached("excerpt", lambda: self._survey(1)[1])

    def sample(self, steps: int = SAMPLE_STEPS) -> Episodes:
        """Random episodes of about this many steps, from parts spread over the log."""

        def draw() -> Episodes:
            # As many parts as hold two full ones' worth of steps.
            wanted = max(3, 2 * PART_STEPS * len(self.parts) // self.n_steps + 1)
            spread = np.linspace(0, len(self.parts) - 1, min(wanted, len(self.parts)))
            picked = spread.round().astype(int)
            blocks = [replace(self.parts[i].read(), first=self._firsts[i]) for i in picked]
            share = steps / sum(block.n_steps for block in blocks)
            drawn = concatenate([block.thinned(share) for block in blocks])
            return with_table_probs(drawn, self.metadata.sources)

        return self.cached(("sample", steps), draw)

    def _survey(self, folds: int) -> Survey:
        """One pass that counts by fold, and leaves the overall counts and the excerpt too."""
        shape = self.n_states, self.n_actions, folds
        work = partial(_survey_part, shape, SAMPLE_STEPS / self.n_steps)
        by_fold, excerpt = self.cached(("survey", folds), lambda: self.reduce(work, _merge_surveys))
        self.cached("counts", lambda: merge_counts(by_fold))
        return by_fold, self.cached("excerpt", lambda: excerpt)

    def cached(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Compute something from this log once."""
        if key not in self._cache:
            self._cache[key] = compute()
        result: Result = self._cache[key]
        return result

    def on(self, client: Client | None) -> Dataset:
        """The same log, its passes run on a Dask cluster. With None, the log itself."""
        if client is None:
            return self
        remote = copy.copy(self)
        remote.client = client
        return remote


def _read(sources: tuple[Source, ...], with_probs: bool, part: Part, first: int) -> Episodes:
    episodes = replace(part.read(with_probs), first=first)
    return with_table_probs(episodes, sources) if with_probs else episodes


def _work_on(
    work: Callable[[Episodes], Result],
    sources: tuple[Source, ...],
    with_probs: bool,
    task: tuple[Part, int],
) -> Result:
    return work(_read(sources, with_probs, *task))


def _survey_part(shape: tuple[int, int, int], share: float, episodes: Episodes) -> Survey:
    return count(episodes, *shape), episodes.thinned(share)


def _merge_surveys(parts: list[Survey]) -> Survey:
    counts, excerpts = zip(*parts, strict=True)
    return [merge_counts(fold) for fold in zip(*counts, strict=True)], concatenate(excerpts)
