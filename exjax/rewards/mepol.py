"""MEPOL (Mutti et al., 2021) as a reward: the distance to the k-th neighbor among states."""

from typing import Any

from exjax.rewards.knn import NeighbourReward, compute_kth_neighbor_reward
from exjax.settings import Count
from exjax.types import Array, Batch, Key


class MEPOL(NeighbourReward):
    neighbours: Count = 4

    def reward(self, state: Any, batch: Batch, key: Key) -> Array:
        distances = self.compute_distances(lambda states: states, batch, self.neighbours)
        return compute_kth_neighbor_reward(distances)
