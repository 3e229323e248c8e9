"""The interface that every estimator has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from offline_eval.data.dataset import Dataset
from offline_eval.estimators.estimate import Estimate
from offline_eval.estimators.problem import Problem, pose
from offline_eval.tabular.policy import PolicyLike

if TYPE_CHECKING:
    from distributed import Client


class Estimator(ABC):
    """Subclass this and write `estimate`; `evaluate` checks the input and calls it."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def evaluate(
        self,
        data: Dataset,
        policy: PolicyLike,
        gamma: float = 1.0,
        horizon: int | None = None,
        confidence: float = 0.95,
        *,
        reward_range: tuple[float, float] | None = None,
        client: Client | None = None,
    ) -> Estimate:
        """Estimate what `policy` would earn in the environment that `data` was logged in."""
        problem = pose(data, [policy], gamma, horizon, confidence, reward_range, client)
        return self.estimate(problem)[0]

    @abstractmethod
    def estimate(self, problem: Problem) -> list[Estimate]:
        """One Estimate for each of the problem's policies, made with `problem.result`."""
