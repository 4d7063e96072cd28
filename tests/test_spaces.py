"""Compares the codecs with `gymnasium.spaces.flatten`."""

import json

import jax
import numpy as np
import pytest

from exjax.envs.spaces import ActionCodec, ObservationCodec
from exjax.errors import InputError

spaces = pytest.importorskip("gymnasium").spaces

VECTOR = spaces.Box(-1, 1, (2,))
IMAGE = spaces.Box(0, 255, (8, 8, 3), np.uint8)
FLOAT_MAX = np.finfo(np.float32).max


def draw_shape(rng):
    return tuple(rng.integers(1, 4, rng.integers(4)).tolist())


def draw_observation_leaf(rng):
    shape = draw_shape(rng)
    counts = rng.integers(1, 5, shape or (2,))
    return [
        spaces.Box(0, 100, shape, rng.choice(["float16", "float32", "int32", "uint8"])),
        spaces.Discrete(rng.integers(1, 5), start=rng.integers(-3, 3)),
        spaces.MultiDiscrete(counts, start=rng.integers(-3, 3, counts.shape)),
        spaces.MultiBinary(shape or 3),
    ][rng.integers(4)]


def draw_action_leaf(rng):
    shape, dtype = draw_shape(rng), rng.choice(["float16", "float32", "float64"])
    low = rng.uniform(-5, 5, shape)
    high = low + rng.choice([0, 1, 7], shape)
    return spaces.Box(np.array(low, dtype), np.array(high, dtype), shape, dtype)


def draw_space(rng, draw_leaf, depth=2):
    if depth == 0 or rng.random() < 0.3:
        return draw_leaf(rng)
    children = [draw_space(rng, draw_leaf, depth - 1) for _ in range(rng.integers(1, 4))]
    if rng.random() < 0.5:
        return spaces.Tuple(children)
    return spaces.Dict(list(zip("zam", children, strict=False)))


def stack_values(values):
    return jax.tree.map(lambda *leaves: np.stack(leaves)[None], *values)


@pytest.mark.parametrize("seed", range(40))
def test_observation_codec_matches_gymnasium_and_round_trips(seed):
    space = draw_space(np.random.default_rng(seed), draw_observation_leaf)
    space.seed(seed)
    codec, values = ObservationCodec.from_space(space), [space.sample() for _ in range(3)]
    expected = np.float32([spaces.flatten(space, value) for value in values])
    assert codec.size == spaces.flatdim(space)
    np.testing.assert_array_equal(codec.encode(values[0]), expected[0], strict=True)
    np.testing.assert_array_equal(codec.encode(stack_values(values)), expected[None], strict=True)
    assert space.contains(codec.decode(expected[0]))
    jax.tree.map(np.testing.assert_array_equal, codec.decode(expected[None]), stack_values(values))
    assert ObservationCodec.from_json(json.loads(json.dumps(codec.to_json()))) == codec


@pytest.mark.parametrize("seed", range(40))
def test_action_codec_maps_unit_range_to_bounds(seed):
    rng = np.random.default_rng(seed)
    space = draw_space(rng, draw_action_leaf)
    codec, flat_space = ActionCodec.from_space(space), spaces.flatten_space(space)
    low, high = np.float64(flat_space.low), np.float64(flat_space.high)
    vectors = np.float32(rng.uniform(-1.5, 1.5, (4, codec.size)))
    for vector in vectors:
        action = codec.decode(vector)
        assert space.contains(action)
        expected = low + (vector.clip(-1, 1) + 1) / 2 * (high - low)
        np.testing.assert_allclose(spaces.flatten(space, action), expected, atol=0.01)
    expected = np.where(high > low, vectors.clip(-1, 1), 0)
    np.testing.assert_allclose(codec.encode(codec.decode(vectors)), expected, atol=0.01)
    assert ActionCodec.from_json(json.loads(json.dumps(codec.to_json()))) == codec


def test_action_codec_from_bounds_equals_that_of_a_box():
    box = spaces.Box(0, np.float32([1, 4]))
    assert ActionCodec.from_bounds(0, [1, 4]) == ActionCodec.from_space(box)


def test_observation_keys_select_and_order_nested_entries():
    space = spaces.Dict(arm=spaces.Dict(camera=IMAGE, joints=VECTOR), mode=spaces.Discrete(2))
    codec = ObservationCodec.from_space(space, ["mode", "arm.joints"])
    assert codec.encode({"arm": {"joints": [3, 4]}, "mode": 1}).tolist() == [0, 1, 3, 4]
    with pytest.raises(InputError, match=r"no entry 'arm\.joints'"):
        codec.encode({"mode": 1})
    with pytest.raises(InputError, match="value 2, which is outside"):
        codec.encode({"arm": {"joints": [3, 4]}, "mode": 2})


def test_desired_goal_is_in_the_state_only_if_named():
    obs = {"observation": [1, 2], "desired_goal": [3, 4], "achieved_goal": [5, 6]}
    space = spaces.Dict([(key, VECTOR) for key in obs])
    codec = ObservationCodec.from_space(space)
    assert codec.encode(obs).tolist() == [1, 2, 5, 6]
    assert (codec.encode_goal(obs).tolist(), codec.achieved_goal_indices) == ([3, 4], (2, 3))
    assert ObservationCodec.from_space(space, list(obs)).encode(obs).tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("space", "keys", "message"),
    [
        (IMAGE, None, "is an image"),
        (spaces.Dict(camera=IMAGE, joints=VECTOR), None, "'camera' is an image.*observation_keys"),
        (spaces.Dict(task=spaces.Text(5)), None, "'task' is a Text"),
        (spaces.Tuple([VECTOR, spaces.Sequence(VECTOR)]), None, "'1' is a Sequence"),
        (spaces.Graph(VECTOR, None), None, "is a Graph"),
        (spaces.Dict(joints=VECTOR), ["joint"], "did you mean 'joints'"),
        (spaces.Dict(joints=VECTOR), ["joints", "joints"], "twice"),
        (VECTOR, ["joints"], "needs a Dict"),
    ],
)
def test_unsupported_observation_space_is_refused(space, keys, message):
    with pytest.raises(InputError, match=message):
        ObservationCodec.from_space(space, keys)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Dict(arm=VECTOR, gripper=spaces.Discrete(2)), r"'gripper' is Discrete\(2\)"),
        (spaces.Box(0, 5, (1,), np.int64), "integer actions"),
        (spaces.Box(0, np.inf, (1,)), "unbounded"),
        (spaces.Box(-FLOAT_MAX, FLOAT_MAX, (1,)), "unbounded"),
        (spaces.Box(-65504, 65504, (1,), np.float16), "unbounded"),
    ],
)
def test_unsupported_action_space_is_refused(space, message):
    with pytest.raises(InputError, match=message):
        ActionCodec.from_space(space)
