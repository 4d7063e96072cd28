"""Contact margins as in MuJoCo before 3.5, on which the published scores were measured.

A contact's margin was the maximum of its two geoms' margins. MuJoCo and MJX now use their sum.
"""

import itertools

import mujoco
import numpy as np

from exjax.errors import InputError


def compile_model(spec: mujoco.MjSpec, sum_contact_margins: bool | None = None) -> mujoco.MjModel:
    """Each contact gets the maximum of its geoms' margins, unless `sum_contact_margins` is set."""
    model = spec.compile()
    colliding = np.flatnonzero(model.geom_contype | model.geom_conaffinity)
    max_margin = model.geom_margin[colliding].max(initial=0)
    if not max_margin and sum_contact_margins is not None:
        raise InputError("this model has no contact margins, so no setting 'sum_contact_margins'")
    if not max_margin or sum_contact_margins:
        return model

    # Two halves sum to max_margin, which is correct unless both geoms have a smaller margin.
    # Those contacts become explicit pairs, whose own margin overrides the geoms'.
    geoms = {geom.id: geom for geom in spec.geoms}
    smaller_margin_geoms = [
        geoms[index] for index in colliding if model.geom_margin[index] < max_margin
    ]
    for first, second in itertools.combinations(smaller_margin_geoms, 2):
        if _can_collide(model, first.id, second.id):
            _add_pair(spec, first, second)
    for index in colliding:
        geoms[index].margin = max_margin / 2
    return spec.compile()


def _can_collide(model: mujoco.MjModel, first: int, second: int) -> bool:
    """MuJoCo's collision filters for two geom indices. An explicit pair would bypass them."""
    ids = [first, second]
    bodies = np.sort(model.geom_bodyid[ids])
    welds = model.body_weldid[bodies]
    parents = model.body_weldid[model.body_parentid[welds]]
    return bool(
        np.any(model.geom_contype[ids] & model.geom_conaffinity[ids[::-1]])
        and welds[0] != welds[1]
        and not (welds.all() and np.any(parents == welds[::-1]))
        and (bodies[0] << 16) + bodies[1] not in model.exclude_signature
    )


def _add_pair(spec: mujoco.MjSpec, first: mujoco.MjsGeom, second: mujoco.MjsGeom) -> None:
    """Adds a pair with the contact parameters that MuJoCo derives for geoms of equal priority."""
    for geom in (first, second):
        geom.name = geom.name or f"geom_{geom.id}"
    spec.add_pair(
        geomname1=first.name,
        geomname2=second.name,
        margin=max(first.margin, second.margin),
        condim=max(first.condim, second.condim),
        friction=np.maximum(first.friction, second.friction)[[0, 0, 1, 2, 2]],
        solref=(first.solref + second.solref) / 2,
        solimp=(first.solimp + second.solimp) / 2,
    )
