"""The interface of every learner: online, offline or diffusion."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import flax.linen as nn

from exjax.errors import InputError
from exjax.networks.cnn import PixelEncoderSpec
from exjax.networks.model import Network
from exjax.networks.residual import ResidualCritic
from exjax.settings import Settings
from exjax.types import Array, Batch, Key, Metrics
from exjax.utils.tree_utils import select_tree

#: (width, heads, use_layer_norm) -> a module from (obs, action, member) to [heads, batch].
CriticFactory = Callable[[int, int, bool], nn.Module]
CriticPart = Literal["none", "trunk", "whole"]


class InitOptions(NamedTuple):
    """Optional arguments of `Learner.init`. A learner reads only the fields it supports."""

    critic: CriticFactory | None = None  # The exploration method's own critic.
    pixel_encoder: PixelEncoderSpec | None = None  # Set if the input begins with images.
    state_size: int | None = None  # The number of leading inputs that are the state, not the goal.
    diffusion_policy: Network | None = None  # The policy to start from, in place of a new one.


DEFAULT_OPTIONS = InitOptions()


class Learner(Settings, abc.ABC):
    """Learns a policy from batches of transitions, which come from replay or from a dataset."""

    #: Whether `init` reads `InitOptions.pixel_encoder`.
    supports_pixels: ClassVar[bool] = False
    #: Whether `update` reads the batch's `reward` and `discount`.
    uses_reward: ClassVar[bool] = True

    @abc.abstractmethod
    def init(
        self, key: Key, obs_size: int, action_size: int, options: InitOptions = DEFAULT_OPTIONS
    ) -> Any:
        """Returns the initial state."""

    def inherit(self, state: Any, pretrained: Any, critic: CriticPart = "none") -> Any:
        """Returns `state` with the policy of `pretrained`, and the part `critic` of its critic."""
        raise InputError(f"{type(self).__name__} cannot be fine-tuned")

    @abc.abstractmethod
    def act(self, state: Any, obs: Array, key: Key, explore: bool | Array) -> Array:
        """Returns actions in [-1, 1] for `obs` of shape [..., obs_size]."""

    @abc.abstractmethod
    def update(self, state: Any, batch: Batch, key: Key) -> tuple[Any, Metrics]:
        """Returns the state after one step on `batch`, and scalar metrics."""


def select_critic(options: InitOptions, blocks: int, default: CriticFactory) -> CriticFactory:
    """Returns the exploration method's own critic, else one of `blocks`, else `default`."""
    if options.critic is None and blocks:
        return lambda width, heads, _: ResidualCritic(width, heads, blocks)
    return options.critic or default


def select_if_exploring[T](explore: bool | Array, exploring: T, evaluating: T) -> T:
    """Selects between two pytrees. A Python bool adds no operation to the program."""
    if isinstance(explore, bool):
        return exploring if explore else evaluating
    return select_tree(explore, exploring, evaluating)


def check_same_module(path: str, new: Network, pretrained: Network) -> None:
    """Raises `InputError` unless `new` can take the parameters of `pretrained`."""
    if new.module != pretrained.module:
        raise InputError(
            f"networks.{path} is a {type(new.module).__name__} that differs from the pre-trained "
            f"run's {type(pretrained.module).__name__}; leave it unset, or pre-train with it"
        )


def copy_critic_parameters(new: Network, old: Network, part: CriticPart) -> Network:
    """Returns `new` with the parameters of `part` copied from `old`."""
    if part == "none":
        return new
    check_same_module("critic", new, old)
    trunk = {name: layer for name, layer in old.params.items() if name.startswith("trunk")}
    return new.replace(params=new.params | (trunk if part == "trunk" else old.params))
