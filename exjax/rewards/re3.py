"""RE3 (Seo et al., 2021): the distance to the k-th neighbor under a fixed random encoder."""

from exjax.networks.model import Network, mlp
from exjax.rewards.base import SingleStateReward
from exjax.rewards.knn import NeighbourReward, compute_kth_neighbor_reward
from exjax.settings import Count
from exjax.types import Array, Batch, Key, Spec


class RE3(SingleStateReward, NeighbourReward):
    neighbours: Count = 3
    width: Count = 1024  # Hidden width of the random encoder.
    features: Count = 512  # The dimension of its output.

    def init(self, key: Key, spec: Spec) -> Network:
        return mlp(key, spec.obs_size, self.width, self.width, self.features)

    def reward(self, state: Network, batch: Batch, key: Key) -> Array:
        distances = self.compute_distances(state, batch, self.neighbours)
        return compute_kth_neighbor_reward(distances)
