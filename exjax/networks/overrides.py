"""Replaces networks and optimizers in an agent's initial state with the user's own."""

import functools
import inspect
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from pydantic import PlainValidator
from pydantic_core import PydanticCustomError

from exjax.errors import InputError, format_error
from exjax.networks.model import Network, TrainState
from exjax.types import Key, PyTree
from exjax.utils import imports

#: Fields of a state that only wrap a network. Paths leave them out.
WRAPPER_FIELDS = ("learner", "model", "train_state", "net")


class OverrideTree(dict[str, Any]):
    """Nested paths, each with an object or `{"name": "file.py:name"}`. It can be a static field."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))


def flatten_overrides(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the object or the name at each dotted path."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten_overrides(value, f"{prefix}{key}.")
            continue
        path, _, last = f"{prefix}{key}".rpartition(".")
        if isinstance(value, str) != (last == "name" and bool(path)):
            raise PydanticCustomError(
                "override", "expected PATH.name='file.py:name', or a Python object at PATH"
            )
        flat[path if isinstance(value, str) else f"{prefix}{key}"] = value
    return flat


def _validate_overrides(values: Any) -> OverrideTree:
    if not isinstance(values, Mapping):
        raise PydanticCustomError("override", "this is a group of settings, not a value")
    tree = OverrideTree()
    for path, value in flatten_overrides(values).items():
        *parents, last = path.split(".")
        group: dict[str, Any] = tree
        for parent in parents:
            group = group.setdefault(parent, {})
        group[last] = {"name": imports.make_absolute(value)} if isinstance(value, str) else value
    return tree


Overrides = Annotated[OverrideTree, PlainValidator(_validate_overrides)]
NO_OVERRIDES = OverrideTree()


def check_serializable(settings: Mapping[str, Any]) -> None:
    """Raises `InputError` if a flattened config has an override that JSON cannot hold."""
    for key, value in settings.items():
        is_code = callable(value) or isinstance(value, optax.GradientTransformation)
        if is_code and key.startswith(("networks.", "optimizers.")):
            raise InputError(
                f"{key} is a Python object, which a run cannot store; set {key}.name to "
                "'file.py:name', or use exjax.make_train"
            )


def apply_overrides[State](
    state: State, key: Key, networks: Mapping[str, Any], optimizers: Mapping[str, Any]
) -> State:
    """Returns `state`, which no update has changed yet, with the given modules and optimizers.

    Target networks and moving averages initially share their arrays with the online network,
    so they are identified by array identity and replaced with it.
    """
    if not (networks or optimizers):
        return state
    old_networks, train_states = find_networks(state), find_train_states(state)
    new_networks, new_optimizers = {}, {}
    for path, value in flatten_overrides(networks).items():
        module = _resolve_override("networks", path, value, old_networks, nn.Module)
        old, path_key = old_networks[path], jax.random.fold_in(key, zlib.crc32(path.encode()))
        new_networks[_get_array_ids(old)] = _create_replacement(path, old, module, path_key)
    for path, value in flatten_overrides(optimizers).items():
        optimizer = _resolve_override(
            "optimizers", path, value, train_states, optax.GradientTransformation
        )
        new_optimizers[_get_array_ids(train_states[path].model)] = optimizer

    def replace_node(node: Any) -> Any:
        if isinstance(node, Network):
            return new_networks.get(_get_array_ids(node), node)
        if not isinstance(node, TrainState):
            return node
        model = jax.tree.map(replace_node, node.model, is_leaf=_is_node)
        if node.optimizer_state == ():
            return node.replace(model=model)
        optimizer = new_optimizers.get(_get_array_ids(node.model), node.optimizer)
        return TrainState.create(model, optimizer)

    return jax.tree.map(replace_node, state, is_leaf=_is_node)


def find_networks(state: PyTree) -> dict[str, Network]:
    """Returns the replaceable networks of an initial state by path, without their copies."""
    nodes = sorted(_iterate_nodes(state), key=lambda item: not isinstance(item[1], TrainState))
    networks = [
        (path + inner_path, network)
        for path, node in nodes
        for inner_path, network in _iterate_nodes(getattr(node, "model", node))
        if network.input_spec is not None
    ]
    return _map_paths_to_originals(networks)


def find_train_states(state: PyTree) -> dict[str, TrainState[Any]]:
    """Returns the parts of an initial state that have an optimizer, by path."""
    nodes = _iterate_nodes(state)
    return _map_paths_to_originals(
        [(p, n) for p, n in nodes if getattr(n, "optimizer_state", ()) != ()]
    )


def _is_node(node: Any) -> bool:
    return isinstance(node, Network | TrainState)


def _iterate_nodes(tree: PyTree) -> Iterator[tuple[tuple[Any, ...], Any]]:
    return (item for item in jax.tree.leaves_with_path(tree, _is_node) if _is_node(item[1]))


def _get_array_ids(tree: PyTree) -> tuple[int, ...]:
    return tuple(map(id, jax.tree.leaves(tree)))


def _map_paths_to_originals(nodes: list[tuple[tuple[Any, ...], Any]]) -> dict[str, Any]:
    originals: dict[tuple[int, ...], tuple[str, Any]] = {}
    for path, node in nodes:
        fields = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
        # SAC keeps its actor in `policy`. Without that field, both learners have the same paths.
        name = ".".join(f for f in fields if f not in WRAPPER_FIELDS).replace("policy.", "")
        originals.setdefault(_get_array_ids(node), (name, node))
    return dict(originals.values())


def _resolve_override(group: str, path: str, value: Any, paths: Collection[str], cls: type) -> Any:
    if path not in paths:
        raise InputError(f"unknown path {group}.{path}; choose from {', '.join(sorted(paths))}")
    if isinstance(value, str):
        value = imports.resolve_name(f"{group}.{path}.name", value, {})
    if callable(value) and not isinstance(value, cls | nn.Module):
        try:
            value = _call_factory(value)
        except Exception as error:
            raise InputError(
                f"{group}.{path} failed with no arguments: {format_error(error)}"
            ) from error
    if not isinstance(value, cls):
        expected = "a flax.linen.Module" if cls is nn.Module else "an optax.GradientTransformation"
        raise InputError(f"{group}.{path} is a {type(value).__name__}; expected {expected}")
    return value


@functools.cache
def _call_factory(factory: Any) -> Any:
    """The result is part of the state's treedef, so every `init` must get the same object."""
    return factory()


def _create_replacement(path: str, old: Network, module: nn.Module, key: Key) -> Network:
    assert old.input_spec is not None
    leaves, treedef = old.input_spec
    inputs = treedef.unflatten(
        jnp.ones(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x for x in leaves
    )
    name, shapes = f"networks.{path}: {type(module).__name__}", _format_shapes(inputs)
    try:
        keywords = dict.fromkeys(getattr(old.module, "keyword_arguments", ()))
        inspect.signature(module.__call__).bind_partial(**keywords)
        output, variables = module.init_with_output(key, *inputs)
    except Exception as error:
        raise InputError(
            f"{name} failed on inputs of shape {shapes}: {format_error(error)}"
        ) from error
    if list(variables) != ["params"]:
        raise InputError(f"{name} has the collections {list(variables)}; expected only 'params'")
    actual, expected = _format_shapes(output), _format_shapes(jax.eval_shape(lambda: old(*inputs)))
    if actual != expected:
        raise InputError(
            f"{name} returns shape {actual} for inputs of shape {shapes}; expected {expected}"
        )
    return old.replace(module=module, params=variables["params"])


def _format_shapes(tree: PyTree) -> str:
    return ", ".join(str(jnp.shape(leaf)) for leaf in jax.tree.leaves(tree))
