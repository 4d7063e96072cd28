"""Selects the skill of a pre-trained policy for a task."""

import jax.numpy as jnp
from flax import struct
from jax.scipy.sparse.linalg import cg

from exjax.networks.layers import normalize_l2
from exjax.networks.model import compute_polyak_average
from exjax.rewards.skills import SkillCarry, Skills
from exjax.types import Array, Key

FIT_SAMPLES = 4096  # The effective number of replayed transitions in the running means.


class SkillSelectionState(struct.PyTreeNode):
    skill: Array
    chosen: Array  # While false, skills are sampled as in pre-training.
    gram: Array  # The running mean of φφᵀ.
    overlap: Array  # The running mean of r·φ.

    @classmethod
    def create(cls, skills: Skills, key: Key) -> SkillSelectionState:
        size, rule = skills.size, skills.on_task
        skill = jnp.full(size, 0.5, float) if rule == "middle" else skills.draw(key)
        chosen = jnp.array(rule in ("middle", "drawn_once"))
        return cls(skill, chosen, jnp.zeros((size, size)), jnp.zeros(size))

    def apply_skill(self, carry: SkillCarry) -> SkillCarry:
        return carry._replace(skill=jnp.where(self.chosen, self.skill, carry.skill))

    def fit_skill(self, features: Array, reward: Array) -> SkillSelectionState:
        """Sets the skill to argmin_w Σ (w·φ − r)², normalized, unless all rewards were 0."""
        batch_means = features.T @ features / len(reward), reward @ features / len(reward)
        gram, overlap = compute_polyak_average(
            (self.gram, self.overlap), batch_means, min(len(reward) / FIT_SAMPLES, 1)
        )
        ridge = 1e-6 * jnp.trace(gram) * jnp.eye(len(gram))
        # Conjugate gradients, since LAPACK's solvers can deadlock under vmap on a CPU.
        solution, _ = cg(gram + ridge, normalize_l2(overlap), maxiter=2 * len(gram))
        has_solution = jnp.any(solution != 0)
        skill = jnp.where(has_solution, normalize_l2(solution), self.skill)
        return SkillSelectionState(skill, self.chosen | has_solution, gram, overlap)
