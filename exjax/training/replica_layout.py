"""The array and device layout of a group's replicas, which are seeds or configs of a sweep."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from exjax.types import Array, PyTree
from exjax.utils import tree_utils

AXIS = "replica"
SHARDED, REPLICATED = PartitionSpec(AXIS), PartitionSpec()

_stack_trees, _index_tree = jax.jit(tree_utils.stack_trees), jax.jit(tree_utils.index_tree)


class SingleReplicaLayout:
    """A single replica has no batch axis, which would slow it down."""

    def get_device(self, index: int, device: Any) -> Any:
        """Returns the device of replica `index`, if the group is assigned `device`."""
        return device

    def move_to_devices(self, tree: PyTree, device: Any, shared: bool = False) -> PyTree:
        return jax.device_put(tree, device, may_alias=shared or None)

    def stack_replicas(self, replicas: Sequence[PyTree]) -> PyTree:
        return replicas[0]

    def get_replica(self, stacked: PyTree, index: int) -> PyTree:
        return stacked

    def map_function(
        self, function: Callable[..., Any], in_axes: Sequence[Any]
    ) -> Callable[..., Any]:
        """`in_axes` has 0 for a per-replica argument, and None for a shared one."""
        return function


class VmapLayout(SingleReplicaLayout):
    """Replicas are stacked along the first axis, on one device."""

    def stack_replicas(self, replicas: Sequence[PyTree]) -> PyTree:
        return _stack_trees(replicas)

    def get_replica(self, stacked: PyTree, index: int) -> PyTree:
        return _index_tree(stacked, index)

    def map_function(
        self, function: Callable[..., Any], in_axes: Sequence[Any]
    ) -> Callable[..., Any]:
        return jax.vmap(function, in_axes)


class ShardedLayout(VmapLayout):
    """The first axis is sharded evenly over devices, and padded with copies of the last replica."""

    def __init__(self, replica_count: int, devices: Sequence[Any]) -> None:
        self.shard_size = -(-replica_count // len(devices))
        self.devices = devices[: -(-replica_count // self.shard_size)]
        self.mesh = Mesh(np.array(self.devices), AXIS)

    def get_device(self, index: int, device: Any) -> Any:
        return self.devices[index // self.shard_size]

    def move_to_devices(self, tree: PyTree, device: Any, shared: bool = False) -> PyTree:
        return jax.device_put(tree, NamedSharding(self.mesh, REPLICATED if shared else SHARDED))

    def stack_replicas(self, replicas: Sequence[PyTree]) -> PyTree:
        """Stacks each shard on its own device, so that no device holds more than its shard."""
        padded = [
            *replicas,
            *[replicas[-1]] * (self.shard_size * len(self.devices) - len(replicas)),
        ]
        shards = [
            _stack_trees(
                jax.device_put(padded[index * self.shard_size :][: self.shard_size], device)
            )
            for index, device in enumerate(self.devices)
        ]

        def combine_shards(*parts: Array) -> Array:
            shape, sharding = (len(padded), *parts[0].shape[1:]), NamedSharding(self.mesh, SHARDED)
            return jax.make_array_from_single_device_arrays(shape, sharding, list(parts))

        return jax.tree.map(combine_shards, *shards)

    def get_replica(self, stacked: PyTree, index: int) -> PyTree:
        shard, row = divmod(index, self.shard_size)
        return _index_tree(jax.tree.map(lambda leaf: leaf.addressable_data(shard), stacked), row)

    def map_function(
        self, function: Callable[..., Any], in_axes: Sequence[Any]
    ) -> Callable[..., Any]:
        """Each device runs its own loop and its own host calls, and none waits for another."""
        specs = tuple(REPLICATED if axis is None else SHARDED for axis in in_axes)
        shard = functools.partial(jax.shard_map, mesh=self.mesh, check_vma=False)
        return shard(super().map_function(function, in_axes), in_specs=specs, out_specs=SHARDED)


def select_layout(replica_count: int) -> SingleReplicaLayout:
    if replica_count == 1:
        return SingleReplicaLayout()
    return (
        VmapLayout()
        if jax.local_device_count() == 1
        else ShardedLayout(replica_count, jax.local_devices())
    )
