"""One decision of Diffusion Veteran in eager PyTorch, on the weights of an exjax planner."""

import itertools
import math
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from exjax.agents.planner.agent import Planner, PlannerState
from exjax.diffusion.sampler import T_END
from exjax.networks.transformer import compute_position_encoding

Weights = dict[str, Any]


def convert_weights(params: Weights, device: str) -> Weights:
    """With each matrix laid out as `nn.Linear` keeps it."""

    def to_tensor(path: Any, array: Any) -> Tensor:
        array = np.array(array.T if path[-1].key == "kernel" else array, order="C")
        return torch.tensor(array, device=device)

    return jax.tree.map_with_path(to_tensor, params)


def apply_linear(weights: Weights, name: int | str, x: Tensor) -> Tensor:
    layer = weights[name if isinstance(name, str) else f"Dense_{name}"]
    return functional.linear(x, layer["kernel"], layer.get("bias"))


def apply_modulation(x: Tensor, shift: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
    """All candidates share a time, so LayerNorm's own scale and shift can do this."""
    weight = None if scale is None else 1 + scale
    return functional.layer_norm(x, x.shape[-1:], weight, shift, eps=1e-6)


def compute_fourier_features(frequencies: Tensor, t: float) -> Tensor:
    angles = 2 * math.pi * t * frequencies[0]
    return torch.cat([angles.sin(), angles.cos()])


def compute_schedule(t: float) -> tuple[float, float]:
    alpha = math.exp(-4.975 * t**2 - 0.05 * t)
    return alpha, math.sqrt(1 - alpha**2)


class TorchPlanner:
    def __init__(self, planner: Planner, state: PlannerState, device: str) -> None:
        self.settings, self.shape = planner, planner.plans.net
        self.plan_net = convert_weights(state.plans.net.average.params, device)
        self.critic = convert_weights(state.scorer.model.params, device)
        self.policy = convert_weights(state.inverse.net.average.params, device)
        self.offset_rms = torch.tensor(np.array(state.plans.offset_rms), device=device)
        self.positions = torch.tensor(
            compute_position_encoding(planner.plans.horizon, self.shape.width)
        ).to(device)

    def apply_attention(self, weights: Weights, x: Tensor) -> Tensor:
        parts = (
            apply_linear(weights, 0, x)
            .unflatten(-1, (3, self.shape.heads, -1))
            .permute(2, 0, 3, 1, 4)
        )
        mixed = functional.scaled_dot_product_attention(*parts)
        return apply_linear(weights, 1, mixed.transpose(1, 2).flatten(2))

    def apply_transformer(
        self, weights: Weights, plans: Tensor, condition: Tensor | None
    ) -> Tensor:
        def compute_modulation(number: int) -> Any:
            return (
                (None,) * 3
                if condition is None
                else apply_linear(weights, number, condition).chunk(3)
            )

        def add_residual(x: Tensor, gate: Tensor | None, change: Tensor) -> Tensor:
            return x + change if gate is None else torch.addcmul(x, gate, change)

        x = apply_linear(weights, 0, plans) + self.positions
        for block in range(self.shape.depth):
            shift, scale, gate = compute_modulation(2 * block + 1)
            x = apply_modulation(x, shift, scale)
            x = add_residual(x, gate, self.apply_attention(weights[f"Attention_{block}"], x))
            shift, scale, gate = compute_modulation(2 * block + 2)
            mlp = weights[f"FeedForward_{block}"]
            hidden = functional.gelu(
                apply_linear(mlp, 1, apply_modulation(x, shift, scale)), approximate="tanh"
            )
            x = add_residual(x, gate, apply_linear(mlp, 0, hidden))
        return x

    def predict_plan_noise(self, plans: Tensor, t: float) -> Tensor:
        net = self.plan_net
        time = compute_fourier_features(net["FourierFeatures_0"]["frequencies"], t)
        time = apply_linear(net, 0, functional.mish(apply_linear(net, 1, time)))
        condition = functional.mish(
            apply_linear(net, 2, functional.mish(apply_linear(net, 3, time)))
        )
        condition = functional.silu(condition)
        x = self.apply_transformer(net["PlanTransformer_0"], plans, condition)
        return apply_linear(net, 5, apply_modulation(x, *apply_linear(net, 4, condition).chunk(2)))

    def predict_action_noise(self, action: Tensor, t: float, states: Tensor) -> Tensor:
        net, blocks = self.policy, self.settings.inverse.net.blocks
        time = compute_fourier_features(net["time_features"]["frequencies"], t)
        time = apply_linear(net, 1, functional.mish(apply_linear(net, 0, time)))
        h = apply_linear(net, "data", torch.cat([action, states])) + apply_linear(net, "time", time)
        for block in range(blocks):
            h = h + apply_linear(net, 2 + block, functional.mish(h))
        return apply_linear(net, 2 + blocks, functional.mish(h))

    @torch.inference_mode()
    def select_action(
        self, first: Tensor, code: Tensor, action: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The plans, their scores and the action, from a scaled state and two initial noises."""
        start = first.expand(len(code), 1, -1)
        times = np.linspace(1, T_END, self.settings.plans.sampler_steps + 1)
        for t, next_t in itertools.pairwise(times):
            noise = self.predict_plan_noise(torch.cat([start, self.offset_rms * code], 1), t)[:, 1:]
            (alpha, sigma), (next_alpha, next_sigma) = compute_schedule(t), compute_schedule(next_t)
            code = next_alpha * (code - sigma * noise) / alpha + next_sigma * noise
        plans = torch.cat([start, self.offset_rms * code], 1)
        features = self.apply_transformer(self.critic["PlanTransformer_0"], plans, None)
        scores = apply_linear(self.critic, 0, features[:, 0])[:, 0]

        endpoints = plans.index_select(0, scores.argmax(0, keepdim=True))[0, :2]  # No host read.
        endpoints[:, :2] -= first[:2]
        times = np.linspace(1, T_END, self.settings.inverse.sampler_steps + 1)
        for t, next_t in itertools.pairwise(times):
            (alpha, sigma), (next_alpha, next_sigma) = compute_schedule(t), compute_schedule(next_t)
            clean = (
                action - sigma * self.predict_action_noise(action, t, endpoints.flatten())
            ) / alpha
            clean = clean.clamp(-1, 1)
            action = next_alpha * clean + next_sigma * (action - alpha * clean) / sigma
        return plans, scores, action.clamp(-1, 1)
