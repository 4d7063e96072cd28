"""The translation of JAX functions to ONNX, against JAX."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exjax.utils.prng import make_key

onnxruntime = pytest.importorskip("onnxruntime")
translation = pytest.importorskip("exjax.utils.onnx_conversion.translation")

WEIGHTS = np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 3, 4)


def draw_numbers(x, index):
    first, second = jax.random.split(jax.random.fold_in(make_key(7), index))
    return jnp.concatenate([jax.random.normal(first, (400,)), jax.random.uniform(second, (5,))])


def scan_in_reverse(x, index):
    total, partial = jax.lax.scan(lambda c, row: (c / 2 + row, c * row), x[0], x, reverse=True)
    return total + partial


def apply_activations(x, index):
    functions = nn.gelu, nn.silu, nn.elu, nn.softplus, nn.softmax, nn.leaky_relu, nn.relu6, jnp.cos
    return jnp.stack([*(f(x) for f in functions), nn.gelu(x, approximate=False)])


FUNCTIONS = {
    "random": draw_numbers,
    "scan": scan_in_reverse,
    "activations": apply_activations,
    "arithmetic": lambda x, index: x % 0.7 + jnp.round(x) + x**3 + (2 + x * x) ** -2 + index // 2,
    "copies": lambda x, index: jnp.pad(jnp.tile(x.T[::-1, 1:], 2), 1, constant_values=x[0, 0]),
    "empty": lambda x, index: jnp.concatenate([x[:, :0] * 2, x], -1),
    "contractions": lambda x, index: jnp.einsum("ij,kij->jk", x, WEIGHTS) * (x @ x.T)[0, 1],
    "left_constant": lambda x, index: WEIGHTS[0].T @ x,
    "dynamic_index": lambda x, index: x[x[:, 0].argmax()] + jnp.asarray(WEIGHTS)[index % 2, 1],
    "take_along_axis": lambda x, index: jnp.take_along_axis(x, x.argmin(0)[None], 0),
    "logic": lambda x, index: jnp.where((x > 0).any(0) & ~(x < 1).all(), x.max(), x.prod(0)),
    "constant": lambda x, index: jnp.ones(2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_model_equals_the_vectorized_function(name):
    x = np.random.default_rng(0).standard_normal((5, 3, 4), np.float32)
    specs = {"x": jax.ShapeDtypeStruct((3, 4), "float32"), "i": jax.ShapeDtypeStruct((), "int32")}
    model = translation.convert_to_onnx(FUNCTIONS[name], specs, "y", row_index_name="i")
    (actual,) = onnxruntime.InferenceSession(model.SerializeToString()).run(["y"], {"x": x})
    expected = jax.jit(jax.vmap(FUNCTIONS[name]))(x, jnp.arange(len(x)))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)
