"""The simulation fields that a task can read, and their layout in one flat vector."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import mujoco
import numpy as np

from exjax.types import Array

#: The state that every task carries from one control step to the next.
STATE = sum(
    int(getattr(mujoco.mjtState, f"mjSTATE_{part}"))
    for part in ("QPOS", "QVEL", "ACT", "WARMSTART")
)
STATE_FIELDS = ("qpos", "qvel", "act", "qacc_warmstart")
#: The other fields of `MjData` that affect a step. A task carries those that its starts set.
INPUT_FIELDS = (
    *("mocap_pos", "mocap_quat", "qfrc_applied", "xfrc_applied", "eq_active", "userdata"),
)
DERIVED_FIELDS = ("sensordata", "xpos", "xmat", "xipos", "site_xpos", "site_xmat")


class View(NamedTuple):
    """MuJoCo's fields after a control step.

    As in dm_control, poses and velocities describe the new state, and forces its last substep.
    """

    qpos: Array
    qvel: Array
    act: Array
    qacc_warmstart: Array
    sensordata: Array
    xpos: Array
    xmat: Array
    xipos: Array
    site_xpos: Array
    site_xmat: Array
    moved: Array  # The step's change in qpos, taken before rounding to float32.


class StateVectorLayout:
    """The offsets of the fields of a `View` in a flat vector. The state fields come first."""

    def __init__(self, model: mujoco.MjModel) -> None:
        nq, nv, body_count, site_count = model.nq, model.nv, model.nbody, model.nsite
        self._shapes = [(nq,), (nv,), (model.na,), (nv,), (model.nsensordata,)]
        self._shapes += [
            (body_count, 3),
            (body_count, 3, 3),
            (body_count, 3),
            (site_count, 3),
            (site_count, 3, 3),
            (nq,),
        ]
        self._offsets = np.cumsum([0, *map(math.prod, self._shapes)]).tolist()
        self.state_size, self.size = self._offsets[len(STATE_FIELDS)], self._offsets[-1]

    def unpack_view(self, vector: Array) -> View:
        return View(*self._split_fields(vector))

    def unpack_state(self, vector: Array) -> dict[str, Array]:
        return dict(zip(STATE_FIELDS, self._split_fields(vector), strict=False))

    def _split_fields(self, vector: Array) -> Iterator[Array]:
        for (low, high), shape in zip(itertools.pairwise(self._offsets), self._shapes, strict=True):
            yield vector[low:high].reshape(shape)


def scale_to_control_range(model: mujoco.MjModel, action: Any) -> Any:
    """Maps [-1, 1] linearly onto each actuator's range."""
    low, high = model.actuator_ctrlrange.T
    return (high + low) / 2 + action * ((high - low) / 2)
