"""DDPG and an ExDM iteration in eager PyTorch, starting from an exjax agent's weights."""

import copy
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from exjax.networks.score import LOG_TIME_FREQUENCIES


def to_tensor(array: Any) -> Tensor:
    return torch.tensor(np.asarray(array))


def make_linear(params: dict[str, Any]) -> nn.Linear:
    layer = nn.Linear(*params["kernel"].shape)
    layer.load_state_dict(
        {"weight": to_tensor(params["kernel"]).T, "bias": to_tensor(params["bias"])}
    )
    return layer


def make_layer_norm(params: dict[str, Any]) -> nn.LayerNorm:
    layer = nn.LayerNorm(len(params["scale"]))
    layer.load_state_dict({"weight": to_tensor(params["scale"]), "bias": to_tensor(params["bias"])})
    return layer


def make_trunk(params: dict[str, Any]) -> nn.Module:
    return nn.Sequential(
        make_linear(params["Dense_0"]), make_layer_norm(params["LayerNorm_0"]), nn.Tanh()
    )


def make_head(params: dict[str, Any]) -> nn.Module:
    return nn.Sequential(
        make_linear(params["Dense_0"]), nn.ReLU(True), make_linear(params["Dense_1"])
    )


class Fourier(nn.Module):
    def __init__(self, frequencies: Any) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(2 * math.pi * to_tensor(frequencies).float())

    def forward(self, x: Tensor) -> Tensor:
        angles = x @ self.frequencies
        return torch.cat([angles.sin(), angles.cos()], -1)


class Critic(nn.Module):
    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__()
        self.trunk = make_trunk(params["trunk"])
        self.heads = nn.ModuleList(make_head(params[f"MLP_{i}"]) for i in range(len(params) - 1))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        hidden = self.trunk(torch.cat([obs, action], -1))
        return torch.cat([head(hidden) for head in self.heads], -1)


class ScoreNet(nn.Module):
    def __init__(self, shape: Any, params: dict[str, Any]) -> None:
        super().__init__()
        self.shape = shape
        dense = (make_linear(params[f"Dense_{i}"]) for i in range(len(params)))
        activation = nn.Mish if shape.activation == "mish" else nn.ReLU
        if shape.frequencies:
            self.features = Fourier(params["FourierFeatures_0"]["frequencies"])
        self.time: nn.Module = Fourier([LOG_TIME_FREQUENCIES])
        if shape.time_width:
            features = Fourier(params["time_features"]["frequencies"])
            self.time = nn.Sequential(features, next(dense), nn.Mish(), next(dense))
        kernel = np.concatenate([params["data"]["kernel"], params["time"]["kernel"]])
        self.input = make_linear(params["data"] | {"kernel": kernel})
        self.blocks = nn.ModuleList()
        for block in range(shape.blocks):
            layers = [nn.Dropout(shape.dropout)] if shape.dropout else []
            if shape.hidden:
                layers += [make_layer_norm(params[f"LayerNorm_{block}"]), next(dense)]
            self.blocks.append(nn.Sequential(*layers, activation(), next(dense)))
        self.output = nn.Sequential(activation(), next(dense))

    def forward(self, x: Tensor, t: Tensor, noise: Tensor, *condition: Tensor) -> Tensor:
        """The denoising error."""
        t = t[..., None]
        log_alpha = -4.975 * t**2 - 0.05 * t
        sigma = (-torch.expm1(2 * log_alpha)).sqrt()
        x_t = log_alpha.exp() * x + sigma * noise
        inputs = [x_t, *condition, *([self.features(x_t)] if self.shape.frequencies else [])]
        time = self.time(t if self.shape.time_width else t.log()).expand(*x_t.shape[:-1], -1)
        h = self.input(torch.cat([*inputs, time], -1))
        for block in self.blocks:
            h = h + block(h)
        predicted = (
            self.output(h) if self.shape.prediction_type == "noise" else -sigma * self.output(h)
        )
        return (predicted - noise).square().sum(-1)


class RunningStatistics:
    """Updated in place, as a CUDA graph requires."""

    def __init__(self, shape: tuple[int, ...], device: str) -> None:
        self.mean, self.variance = (torch.full(shape, x, device=device) for x in (0.0, 1.0))
        self.batch_count = torch.zeros((), device=device)

    def update(self, batch: Tensor, rate: float = 0.0) -> None:
        weight = self.batch_count.add_(1).reciprocal().clamp_(min=rate)
        variance, mean = torch.var_mean(batch, 0, correction=0)
        shift = mean - self.mean
        self.variance.addcmul_(weight, shift.square()).lerp_(variance, weight)
        self.mean.addcmul_(weight, shift)


class DDPG(nn.Module):
    """`random` has `rand` and `randn`. It is `torch` itself, except when outputs are compared."""

    def __init__(self, agent: Any, state: Any, device: str = "cpu", random: Any = torch) -> None:
        super().__init__()
        self.agent, self.ddpg, self.random, self.device = agent, agent.learner, random, device
        self.weights: dict[nn.Module, list[nn.Parameter]] = {}
        self.optimizers: dict[nn.Module, torch.optim.Adam] = {}
        actor, rate = state.learner.actor.model.params, self.ddpg.learning_rate
        self.actor = self.register_network(
            nn.Sequential(make_trunk(actor["Trunk_0"]), make_head(actor["MLP_0"])), rate
        )
        self.critic = self.register_network(Critic(state.learner.critic.model.params), rate)
        self.target = self.register_network(copy.deepcopy(self.critic).requires_grad_(False))

    def register_network(self, net: nn.Module, learning_rate: float | None = None) -> nn.Module:
        self.weights[net] = list(net.to(self.device).parameters())
        if learning_rate:
            options = {"fused": True, "capturable": self.device == "cuda"}
            self.optimizers[net] = torch.optim.Adam(self.weights[net], learning_rate, **options)
        return net

    def minimize_loss(self, net: nn.Module, loss: Tensor) -> Tensor:
        self.optimizers[net].zero_grad()
        loss.backward(inputs=self.weights[net])
        self.optimizers[net].step()
        return loss.detach()

    @torch.no_grad()
    def update_ema(self, target: nn.Module, online: nn.Module, rate: float) -> None:
        torch._foreach_lerp_(self.weights[target], self.weights[online], rate)

    def sample_uniform(self, *shape: int) -> Tensor:
        return self.random.rand(shape, device=self.device)

    def sample_normal(self, *shape: int) -> Tensor:
        return self.random.randn(shape, device=self.device)

    def add_action_noise(self, pre_tanh: Tensor, noise: Tensor) -> Tensor:
        action = pre_tanh.tanh() + noise
        return action + (action.clamp(-1, 1) - action).detach()

    @torch.no_grad()
    def act(self, obs: np.ndarray) -> np.ndarray:
        mean = self.actor(torch.from_numpy(obs).to(self.device)).tanh()
        return (mean + self.ddpg.noise * self.sample_normal(len(mean))).clamp(-1, 1).cpu().numpy()

    def update_networks(
        self, obs: Tensor, action: Tensor, next_obs: Tensor, discount: Tensor, reward: Tensor
    ) -> dict[str, Tensor]:
        ddpg, metrics = self.ddpg, {}
        noise = (ddpg.noise * self.sample_normal(2, *action.shape)).clamp(
            -ddpg.noise_clip, ddpg.noise_clip
        )
        with torch.no_grad():
            next_q = self.target(next_obs, self.add_action_noise(self.actor(next_obs), noise[0]))
            target = reward + discount * next_q.amin(-1)
        errors = (self.critic(obs, action) - target[:, None]).square()
        metrics["critic_loss"] = self.minimize_loss(self.critic, errors.mean(0).sum())
        pre_tanh = self.actor(obs)
        q = self.critic(obs, self.add_action_noise(pre_tanh, noise[1])).amin(-1)
        loss = ddpg.action_penalty * pre_tanh.square().mean() - q.mean()
        metrics["actor_loss"] = self.minimize_loss(self.actor, loss)
        self.update_ema(self.target, self.critic, ddpg.target_rate)
        return metrics


class ExDM(DDPG):
    def __init__(self, agent: Any, state: Any, device: str = "cpu", random: Any = torch) -> None:
        super().__init__(agent, state, device, random)
        self.method = method = agent.reward
        states = ScoreNet(method.state_net, state.reward.state_denoiser.model.params)
        self.states = self.register_network(states, method.learning_rate)
        self.average = self.register_network(copy.deepcopy(states).requires_grad_(False).eval())
        self.features = self.register_network(Fourier(state.inputs.frequencies))
        if method.action_score:
            actions = ScoreNet(method.action_net, state.reward.action_denoiser.model.params)
            self.actions = self.register_network(actions, method.learning_rate)
        self.input_moments = RunningStatistics(state.inputs.moments.mean.shape, device)
        self.reward_moments = RunningStatistics((), device)

    def scale_observations(self, obs: Tensor) -> Tensor:
        if not self.agent.inputs.standardize:
            return obs
        return ((obs - self.input_moments.mean) / self.input_moments.variance.sqrt()).clamp(-5, 5)

    def compute_features(self, obs: Tensor) -> Tensor:
        return torch.cat([obs, self.features(obs)], -1) if self.agent.inputs.frequencies else obs

    def fit_scores(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> dict[str, Tensor]:
        method, states = self.method, obs if self.method.reward_state == "obs" else next_obs
        t, noise = (
            method.noising.compute_time(self.sample_uniform(1, len(obs))),
            self.sample_normal(1, *obs.shape),
        )
        if method.antithetic_sampling:
            t, noise = torch.cat([t, t]), torch.cat([noise, -noise])
        losses = {
            "state_score_loss": self.minimize_loss(
                self.states, self.states(states, t, noise).mean()
            )
        }
        if method.action_score:
            t, noise = (
                0.001 + 0.999 * self.sample_uniform(len(obs)),
                self.sample_normal(*action.shape),
            )
            error = self.actions(action, t, noise, obs)
            losses["action_score_loss"] = self.minimize_loss(self.actions, error.mean())
        self.update_ema(self.average, self.states, method.ema_rate)
        return losses

    @torch.no_grad()
    def reward(self, states: Tensor) -> Tensor:
        method, (rows, size) = self.method, states.shape
        if method.antithetic_sampling:
            half = method.draws // 2
            strata = torch.arange(half, device=self.device)[:, None]
            t = method.noising.compute_time((strata + self.sample_uniform()) / half).repeat(2, 1)
            noise = size**0.5 * F.normalize(self.sample_normal(half, rows, size), dim=-1)
            noise = torch.cat([noise, -noise])
        else:
            t = method.noising.compute_time(self.sample_uniform(method.draws, rows))
            noise = self.sample_normal(method.draws, rows, size)
        tile = max(1024 // rows, 1) if self.device == "cpu" else method.draws
        draws = zip(t.split(tile), noise.split(tile), strict=True)
        error = torch.cat([self.average(states, *draw) for draw in draws]).mean(0)
        if method.reward_transform == "linear":
            return error
        return (method.exponent_scale * (error - error.mean())).clamp(max=3).exp()

    def update(self, batch: list[Tensor], uniform: list[Tensor]) -> dict[str, Tensor]:
        """Each batch is [obs, action, next_obs, discount]."""
        method = self.method
        if self.agent.inputs.standardize:
            self.input_moments.update(uniform[2])
        metrics = self.fit_scores(
            self.scale_observations(uniform[0]), uniform[1], self.scale_observations(uniform[2])
        )
        obs, action, next_obs, discount = batch
        obs, next_obs = self.scale_observations(obs), self.scale_observations(next_obs)
        reward = self.reward(obs if method.reward_state == "obs" else next_obs)
        metrics["intrinsic_reward"] = reward.mean()
        self.reward_moments.update(reward, method.scaling_rate)
        if method.scaling == "standardize":
            reward = reward - self.reward_moments.mean
        reward = reward / (self.reward_moments.variance.sqrt() + 1e-8)

        obs, next_obs = self.compute_features(obs), self.compute_features(next_obs)
        return metrics | self.update_networks(obs, action, next_obs, discount, reward)

    def run_iteration(self, windows: list[Tensor]) -> dict[str, Tensor]:
        """Samples from windows that are already cut, which spares it the buffer's work."""

        def sample_batch(recency: float) -> list[Tensor]:
            age = self.sample_uniform(self.agent.batch_size) ** recency * (len(windows[0]) - 1)
            return [column[-1 - age.long()] for column in windows]

        batch = sample_batch(self.agent.recency)
        return self.update(batch, batch if self.agent.recency == 1 else sample_batch(1))
