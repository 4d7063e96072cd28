"""The kitchen's initial qpos, and the goal joint positions of each subtask."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from exjax.types import Array

# fmt: off
#: The arm (9), four knobs with their burners (8), the light switch and its lamp, the sliding door,
#: the two hinged doors, the microwave, and the kettle's position and quaternion.
START = np.array([
    0.148388023, -1.76848573, 1.84390296, -2.4768576, 0.260252026, 0.712533105, 1.59515394,
    0.0479267505, 0.0371350919,
    -2.6627985e-4, -5.18043486e-5, 3.1287722e-5, -4.51199853e-5, -3.90842156e-6, -4.22629655e-5,
    6.28065475e-5, 4.04984708e-5,
    4.62730939e-4, -2.26906415e-4, -4.65501369e-4, -6.44129196e-3, -1.77048263e-3, 1.08009684e-3,
    -0.26939744, 0.350383255, 1.61944683, 1.00618764, 4.0639512e-3, -6.62095997e-3, -2.68278933e-4,
])
# fmt: on


class Subtask(NamedTuple):
    """Achieved while the `tested_entries` of its qpos slice are within `radius` of `goal`."""

    qpos_index: int  # The qpos index of the first entry of `goal`.
    goal: tuple[float, ...]
    radius: float = 0.3
    tested_entries: slice = slice(None)  # A slice of `goal`.
    overshoot: bool = False  # Whether values below `goal` have zero error.

    @property
    def entries(self) -> slice:
        return slice(self.qpos_index, self.qpos_index + len(self.goal))

    def compute_distance(self, qpos: Array) -> Array:
        error = (qpos[..., self.entries] - jnp.array(self.goal))[..., self.tested_entries]
        return jnp.linalg.norm(jnp.maximum(error, 0) if self.overshoot else error, axis=-1)

    def is_achieved(self, qpos: Array) -> Array:
        return self.compute_distance(qpos) < self.radius


def check_subtasks(subtasks: Sequence[Subtask], qpos: Array) -> Array:
    """Returns [..., subtask]: whether each subtask is achieved at `qpos`."""
    return jnp.stack([subtask.is_achieved(qpos) for subtask in subtasks], -1)


def set_subtask_pose(qpos: np.ndarray, *subtasks: Subtask) -> np.ndarray:
    """Returns a copy of `qpos` with the entries of `subtasks` set to their goals."""
    qpos = qpos.copy()
    for subtask in subtasks:
        qpos[subtask.entries] = subtask.goal
    return qpos


_SHARED_SUBTASKS = (
    Subtask(22, (-0.75,)),  # The microwave.
    Subtask(23, (-0.23, 0.75, 1.62, 0.99, 0.0, 0.0, -0.06)),  # The kettle.
    Subtask(17, (-0.69, -0.05)),  # The light switch.
)
D4RL_TASKS = {
    "partial": (*_SHARED_SUBTASKS, Subtask(19, (0.37,))),  # The sliding door.
    "mixed": (*_SHARED_SUBTASKS, Subtask(11, (-0.88, -0.01))),  # The bottom left burner.
}

#: LEXA's (Mendonca et al., 2021), which TLDR and METRA are evaluated on.
TLDR_GOALS = {
    "bottom burner": Subtask(9, (-0.88, -0.01), 0.5, slice(0, 1), overshoot=True),
    "light switch": Subtask(17, (-0.69, -0.05), 0.44, slice(0, 1), overshoot=True),
    "slide cabinet": Subtask(19, (0.37,), 0.1),
    "hinge cabinet": Subtask(20, (0.0, 0.5), 0.2, slice(1, 2)),
    "microwave": Subtask(22, (-0.5,), 0.2),
    "kettle": Subtask(23, (-0.23, 0.75, 1.62), 0.2, slice(0, 2)),
}
