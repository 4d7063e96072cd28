"""D4RL's maze2d: a ball pushed through a maze, with MuJoCo's soft contacts in closed form."""

import jax
import jax.numpy as jnp
import numpy as np

from exjax.envs.base import Env, Outcome
from exjax.envs.coverage import CoverageGrid
from exjax.envs.dataset_conventions import DatasetConventions
from exjax.envs.goal_set import GOAL_RADIUS
from exjax.envs.maze.block_layouts import LARGE, MEDIUM, BlockMazeLayout
from exjax.envs.return_scoring import ReturnScoring
from exjax.envs.wall_map import WallMap
from exjax.types import Array, Key, Spec

UMAZE = "##### #S..# ###.# #...# #####"
#: Name: (layout, goal, episode length, returns that score 0 and 100, D4RL's row count).
MAZES = {
    "maze2d-umaze": (UMAZE, (1, 1), 300, (23.85, 161.86), 1_000_000),
    "maze2d-medium": (MEDIUM, (6, 6), 600, (13.13, 277.39), 2_000_000),
    "maze2d-large": (LARGE, (7, 9), 800, (6.7, 273.99), 4_000_000),
}

RADIUS, MASS, GEAR, DAMPING, TIMESTEP, MAX_SPEED = 0.1, 4.18879, 100.0, 1.0, 0.01, 5.0
WALL_SHIFT = 0.2  # Cell (i, j) is centered at (i, j) minus this, while goals are at (i, j).
MARGIN = 0.002
# MuJoCo's default contact: a critically damped spring of time constant 0.02 and impedance 0.95.
STIFFNESS, CONTACT_DAMPING = 1 / (0.95 * 0.02) ** 2, 2 / (0.95 * 0.02)


def compute_impedance(depth: Array) -> Array:
    """Returns MuJoCo's impedance: 0.9 to 0.95 over the first millimeter, in two parabolas."""
    x = jnp.minimum(jnp.abs(depth) / 0.001, 1)
    return 0.9 + 0.05 * jnp.where(x < 0.5, 2 * x**2, 1 - 2 * (1 - x) ** 2)


def compute_contact_force(
    free_acceleration: Array, velocity: Array, normals: Array, depths: Array
) -> Array:
    """Returns the [2] force of the walls on the ball. A contact with a negative depth is inactive.

    With a₀ = `free_acceleration`, MuJoCo minimizes ½m‖a − a₀‖² + ½ Σ D_i·min(0, n_i·a − aref_i)².
    This uses Newton's method.
    """
    impedance = compute_impedance(depths)
    reference_acceleration = STIFFNESS * impedance * depths - CONTACT_DAMPING * normals @ velocity
    weights = jnp.where(depths > 0, MASS * impedance / (1 - impedance), 0.0)
    acceleration = free_acceleration
    for _ in range(3):
        active_normals = normals.T * weights * (normals @ acceleration < reference_acceleration)
        (a, b), (_, c) = MASS * jnp.eye(2) + active_normals @ normals
        inverse = jnp.array([[c, -b], [-b, a]]) / (a * c - b * b)
        acceleration = inverse @ (
            MASS * free_acceleration + active_normals @ reference_acceleration
        )
    return MASS * (acceleration - free_acceleration)


class Maze2d(Env):
    """Observes (x, y, vx, vy), where x is the row. The reward is 1 for each step near the goal."""

    step_seconds = TIMESTEP
    dataset_conventions = DatasetConventions(non_reset_flag_names=("terminals", "timeouts"))

    def __init__(self, name: str, bin_size: float = 0.1) -> None:
        drawing, goal, length, reference_returns, self.data_steps = MAZES[name]
        self.name = name
        self.free = np.array([[cell != "#" for cell in row] for row in drawing.split()])
        self.goal = np.array(goal, np.float32)
        self.return_scoring = ReturnScoring(reference_returns, uses_first_hit_score=True)
        segments = (
            BlockMazeLayout.from_drawing(drawing, cell_size=1).walls.get_wall_segments()[..., ::-1]
            + 1
            - WALL_SHIFT
        )
        self.wall_map = WallMap(segments, crosses_wall=self.crosses_wall)
        self.spec = Spec(4, 2, length, terminates=False, stride=15, has_sparse_goal_reward=True)
        self.bins = CoverageGrid.from_cells(self.free, (-0.5 - WALL_SHIFT,) * 2, bin_size)

    def sample_cell(self, key: Key) -> Array:
        return jax.random.choice(key, jnp.argwhere(self.free, size=int(self.free.sum())))

    def reset(self, key: Key) -> tuple[Array, Array]:
        keys = jax.random.split(key, 3)
        position = self.sample_cell(keys[0]) + 0.1 * jax.random.uniform(keys[1], (2,), minval=-1)
        state = jnp.concatenate([position, 0.1 * jax.random.normal(keys[2], (2,))])
        return state, state

    def step(self, state: Array, action: Array) -> tuple[Array, Outcome]:
        position, velocity = state[:2], jnp.clip(state[2:], -MAX_SPEED, MAX_SPEED)
        force = GEAR * jnp.clip(action, -1, 1) - DAMPING * velocity
        with jax.default_matmul_precision("highest"):
            force += compute_contact_force(
                force / MASS, velocity, *self._compute_contacts(position)
            )
        velocity += TIMESTEP * force / (MASS + TIMESTEP * DAMPING)
        state = jnp.concatenate([position + TIMESTEP * velocity, velocity])
        reward = jnp.linalg.norm(state[:2] - self.goal) <= GOAL_RADIUS
        return state, Outcome(state, jnp.float32(reward), jnp.array(False))

    def crosses_wall(self, start: Array, end: Array) -> Array:
        """Returns whether any of 9 points on the line from `start` to `end` is inside a wall."""
        points = start + jnp.linspace(0, 1, 9)[:, None] * (end - start)
        x, y = jnp.round(points + WALL_SHIFT).astype(int).T
        return ~jnp.asarray(self.free).at[x, y].get(mode="clip", wrap_negative_indices=False).all()

    def _compute_contacts(self, position: Array) -> tuple[Array, Array]:
        """Returns the [4, 2] normals and [4] depths of the contacts with the four nearest cells."""
        cells = jnp.floor(position + WALL_SHIFT) + np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
        offsets = position + WALL_SHIFT - cells
        offsets -= jnp.clip(offsets, -0.5, 0.5)
        distances = jnp.maximum(jnp.linalg.norm(offsets, axis=-1), 1e-9)
        free = jnp.asarray(self.free)[*cells.astype(int).T]
        return offsets / distances[:, None], jnp.where(free, -1.0, RADIUS + MARGIN - distances)
