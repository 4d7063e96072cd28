"""Translates a JAX function of single rows into an ONNX model of batches.

A value is either a constant, which JAX evaluates, or a `Tensor` with a leading batch axis.
"""

import functools
import itertools
import math
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax.extend import core

from exjax.errors import InputError
from exjax.utils import prng
from exjax.utils.jaxprs import trace_without_dead_code
from exjax.utils.onnx_conversion import philox
from exjax.utils.onnx_conversion.decompositions import DECOMPOSITIONS
from exjax.utils.onnx_conversion.graph import (
    Tensor,
    apply_operator,
    build_model,
    cast_tensor,
    get_storage_dtype,
    reshape_rows,
)

#: A `JaxprEqn`, whose annotations lack the shapes and dtypes of its variables.
type Equation = Any

# fmt: off
ELEMENTWISE_OPERATORS = {
    "abs": "Abs", "add": "Add", "add_any": "Add", "ceil": "Ceil", "cos": "Cos", "div": "Div",
    "eq": "Equal", "erf": "Erf", "exp": "Exp", "floor": "Floor", "ge": "GreaterOrEqual",
    "gt": "Greater", "le": "LessOrEqual", "log": "Log", "logistic": "Sigmoid", "lt": "Less",
    "max": "Max", "min": "Min", "mul": "Mul", "neg": "Neg", "pow": "Pow", "round": "Round",
    "sign": "Sign", "sin": "Sin", "sqrt": "Sqrt", "sub": "Sub", "tanh": "Tanh",
}
#: Primitives that only copy their operands' elements.
COPYING_PRIMITIVES = (
    "pad", "reshape", "rev", "slice", "split", "squeeze", "stack", "tile", "transpose", "unstack",
)
# fmt: on
LOGICAL_OPERATORS = {"and": "And", "not": "Not", "or": "Or", "xor": "Xor"}
REDUCTION_OPERATORS = {
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "reduce_prod": "ReduceProd",
    "reduce_sum": "ReduceSum",
}
#: The parameter that holds the body of each primitive that only calls it.
CALL_PARAMETERS = {
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "jit": "jaxpr",
}


def convert_to_onnx(
    function: Callable[..., jax.Array],
    row_specs: Mapping[str, jax.ShapeDtypeStruct],
    output_name: str,
    row_index_name: str | None = None,
) -> onnx.ModelProto:
    """Returns a model of `vmap(function)`, with an input for each argument in `row_specs`.

    The argument `row_index_name` is not an input: it is the index of the row in its batch.
    """
    inputs = {name: (Tensor(name), row) for name, row in row_specs.items()}
    inputs.pop(row_index_name or "", None)
    batch_shape = apply_operator("Shape", next(iter(inputs.values()))[0], end=1)
    row_indices = apply_operator("Range", 0, apply_operator("Squeeze", batch_shape), 1)
    arguments = [
        cast_tensor(inputs[name][0], get_storage_dtype(row.dtype))
        if name in inputs
        else row_indices
        for name, row in row_specs.items()
    ]
    jaxpr: Any = trace_without_dead_code(function, *row_specs.values())
    translator = _Translator(batch_shape)
    (output,), (aval,) = translator.translate_jaxpr(jaxpr, arguments), jaxpr.out_avals
    output = cast_tensor(translator.convert_to_tensor(output), aval.dtype)
    return build_model(inputs, output_name, output, jax.ShapeDtypeStruct(aval.shape, aval.dtype))


class _Translator:
    def __init__(self, batch_shape: Tensor) -> None:
        self._batch_shape = batch_shape

    def translate_jaxpr(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        values |= zip(jaxpr.constvars, jaxpr.consts, strict=True)

        def read_value(atom: Any) -> Any:
            aval = atom.aval
            if isinstance(atom, core.Literal):
                return np.asarray(atom.val, aval.dtype)
            if aval.size == 0:  # In the shape of ONNX's Reshape, 0 has another meaning.
                return np.zeros(aval.shape, aval.dtype)
            return values[atom]

        for equation in jaxpr.eqns:
            results = self._translate_equation(equation, [read_value(x) for x in equation.invars])
            results = results if equation.primitive.multiple_results else [results]
            values |= zip(equation.outvars, results, strict=True)
        return [read_value(atom) for atom in jaxpr.outvars]

    def convert_to_tensor(self, value: Any) -> Tensor:
        """Repeats a constant for each row."""
        if isinstance(value, Tensor):
            return value
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            if jax.random.key_impl(value) != prng.IMPLEMENTATION:
                raise InputError(f"ONNX export supports only {prng.IMPLEMENTATION} random keys")
            words = np.asarray(jax.random.key_data(value), np.int64)
            value = philox.pack_key(words[..., 0], words[..., 1])
        shape = apply_operator("Concat", self._batch_shape, np.int64(np.shape(value)), axis=0)
        return apply_operator("Expand", value, shape)

    def _translate_equation(self, equation: Equation, operands: list[Any]) -> Any:
        name, params = equation.primitive.name, equation.params
        if name in CALL_PARAMETERS:
            return self.translate_jaxpr(params[CALL_PARAMETERS[name]], operands)
        if not any(isinstance(x, Tensor) for x in operands):
            return equation.primitive.bind(*operands, **params)
        if name in DECOMPOSITIONS:
            function = functools.partial(DECOMPOSITIONS[name], **params)
            jaxpr = jax.make_jaxpr(function)(*(x.aval for x in equation.invars))
            return self.translate_jaxpr(jaxpr, operands)[0]
        if name in COPYING_PRIMITIVES:
            results = self._copy_elements(equation, operands)
            return results if equation.primitive.multiple_results else results[0]

        first, first_aval, aval = operands[0], equation.invars[0].aval, equation.outvars[0].aval
        match name:
            case "copy" | "stop_gradient":
                return first
            case "optimization_barrier":
                return operands
            case "mul" if any(not isinstance(x, Tensor) and not np.any(x) for x in operands):
                return np.zeros(aval.shape, aval.dtype)  # Removes disabled exploration noise.
            case "scan":
                return self._unroll_scan(equation, operands)
            case "convert_element_type":
                return cast_tensor(first, get_storage_dtype(aval.dtype))
            case "broadcast_in_dim":
                sizes = dict(zip(params["broadcast_dimensions"], first_aval.shape, strict=True))
                reshaped = reshape_rows(first, [sizes.get(axis, 1) for axis in range(aval.ndim)])
                return apply_operator("Expand", reshaped, [1, *aval.shape])
            case "concatenate":
                tensors = map(self.convert_to_tensor, operands)
                return apply_operator("Concat", *tensors, axis=params["dimension"] + 1)
            case "gather":
                return self._gather_elements(equation, *operands)
            case "dot_general":
                return _contract_operands(equation, operands)
            case "argmax" | "argmin":
                operator = {"argmax": "ArgMax", "argmin": "ArgMin"}[name]
                return apply_operator(operator, first, axis=params["axes"][0] + 1, keepdims=0)
            case _ if name in REDUCTION_OPERATORS:
                axes = np.int64(params["axes"]) + 1
                return apply_operator(
                    REDUCTION_OPERATORS[name], first, axes, keepdims=0, noop_with_empty_axes=1
                )
            case "reduce_and" | "reduce_or":
                operator = {"reduce_and": "ReduceMin", "reduce_or": "ReduceMax"}[name]
                axes, numbers = np.int64(params["axes"]) + 1, cast_tensor(first, np.float32)
                reduced = apply_operator(
                    operator, numbers, axes, keepdims=0, noop_with_empty_axes=1
                )
                return cast_tensor(reduced, np.bool_)
            case "random_fold_in" if not aval.shape:
                return philox.fold_in_data(*map(self.convert_to_tensor, operands))
            case "random_split" if not first_aval.shape:
                return philox.split_key(first, aval.shape)
            case "random_bits" if not first_aval.shape and params["bit_width"] == 32:
                return philox.draw_words(first, aval.shape, params["num_streams"])
            case "bitcast_convert_type" if (first_aval.dtype, aval.dtype) == ("uint32", "float32"):
                return philox.reinterpret_as_float(first)
        return _apply_elementwise(equation, operands)

    def _copy_elements(self, equation: Equation, operands: list[Any]) -> list[Tensor]:
        """Applies the primitive to the elements' flat indices, and gathers at the result."""
        tensors, indices, offset = [], [], 0
        for operand, atom in zip(operands, equation.invars, strict=True):
            size = atom.aval.size
            tensors.append(reshape_rows(self.convert_to_tensor(operand), [size]))
            indices.append(np.arange(offset, offset + size, dtype="int32").reshape(atom.aval.shape))
            offset += size
        flat = apply_operator("Concat", *tensors, axis=1) if len(tensors) > 1 else tensors[0]
        return [
            reshape_rows(flat, result.shape)
            if np.array_equal(np.ravel(result), np.arange(offset))
            else apply_operator("Gather", flat, result, axis=1)
            for result in jax.tree.leaves(equation.primitive.bind(*indices, **equation.params))
        ]

    def _gather_elements(self, equation: Equation, operand: Any, starts: Any) -> Tensor:
        """An element's flat index is that for starts of 0, plus the offset of its clipped start."""
        operand_aval, starts_aval = (atom.aval for atom in equation.invars)
        shape, dimensions = equation.outvars[0].aval.shape, equation.params["dimension_numbers"]
        sizes, axes = equation.params["slice_sizes"], dimensions.start_index_map
        flat_indices = np.arange(operand_aval.size, dtype="int32").reshape(operand_aval.shape)
        zeros = np.zeros(starts_aval.shape, "int32")
        base = jax.lax.gather(flat_indices, zeros, dimensions, sizes, mode="clip")
        limits = np.int32([operand_aval.shape[axis] - sizes[axis] for axis in axes])
        strides = np.int32([math.prod(operand_aval.shape[axis + 1 :]) for axis in axes])

        def compute_indices(starts: jax.Array) -> jax.Array:
            offsets = (jnp.clip(starts, 0, limits) * strides).sum(-1)
            return (base + jnp.expand_dims(offsets, dimensions.offset_dims)).ravel()

        (indices,) = self.translate_jaxpr(jax.make_jaxpr(compute_indices)(starts_aval), [starts])
        flat = reshape_rows(self.convert_to_tensor(operand), [operand_aval.size])
        gathered = apply_operator("GatherElements", flat, self.convert_to_tensor(indices), axis=1)
        return reshape_rows(gathered, shape)

    def _unroll_scan(self, equation: Equation, operands: list[Any]) -> list[Any]:
        """Unrolling makes constants of what depends only on the step, such as time embeddings."""
        params = equation.params
        constants, carry, sequences = map(list, params["ft_in"].update(operands).unpack())
        order = -1 if params["reverse"] else 1
        outputs = []
        for index in range(params["length"])[::order]:
            items = [
                apply_operator("Gather", x, index, axis=1) if isinstance(x, Tensor) else x[index]
                for x in sequences
            ]
            results = self.translate_jaxpr(params["jaxpr"], [*constants, *carry, *items])
            carry, output = map(list, params["ft_out"].update(results).unpack())
            outputs.append(
                [apply_operator("Unsqueeze", self.convert_to_tensor(x), [1]) for x in output]
            )
        stacked = [
            apply_operator("Concat", *x, axis=1) for x in zip(*outputs[::order], strict=True)
        ]
        return [*carry, *stacked]


def _apply_elementwise(equation: Equation, operands: list[Any]) -> Any:
    name, aval = equation.primitive.name, equation.outvars[0].aval
    operands = [
        reshape_rows(x, [1] * aval.ndim)
        if isinstance(x, Tensor) and atom.aval.ndim < aval.ndim
        else x
        for x, atom in zip(operands, equation.invars, strict=True)
    ]
    match name, operands:
        case "select_n", [predicate, if_false, if_true] if equation.invars[0].aval.dtype == bool:
            if not isinstance(predicate, Tensor) and (np.all(predicate) or not np.any(predicate)):
                return if_true if np.all(predicate) else if_false
            if aval.dtype == bool:
                numbers = (cast_tensor(x, np.int64) for x in (if_true, if_false))
                return cast_tensor(apply_operator("Where", predicate, *numbers), np.bool_)
            return apply_operator("Where", predicate, if_true, if_false)
        case "rem", _:
            return apply_operator("Mod", *operands, fmod=1)
        case "shift_right_logical", [value, shift] if not isinstance(shift, Tensor):
            return value / 2 ** np.int64(shift)
        case _ if name in LOGICAL_OPERATORS:
            prefix = "" if aval.dtype == bool else "Bitwise"
            return apply_operator(prefix + LOGICAL_OPERATORS[name], *operands)
        case _ if name in ELEMENTWISE_OPERATORS:
            return apply_operator(ELEMENTWISE_OPERATORS[name], *operands)
    raise InputError(f"ONNX export does not support JAX's {name} operation; use a .jaxexport file")


def _contract_operands(equation: Equation, operands: list[Any]) -> Tensor:
    (left_axes, right_axes), (left_shared, right_shared) = equation.params["dimension_numbers"]
    left_rank, right_rank = (atom.aval.ndim for atom in equation.invars)
    is_dense_layer = (*left_axes, *right_axes, right_rank) == (left_rank - 1, 0, 2)
    if is_dense_layer and not left_shared and not isinstance(operands[1], Tensor):
        return apply_operator("MatMul", *operands)
    batch, *letters = list(string.ascii_lowercase)
    left, right = letters[:left_rank], letters[left_rank : left_rank + right_rank]
    for left_axis, right_axis in zip(
        (*left_axes, *left_shared), (*right_axes, *right_shared), strict=True
    ):
        right[right_axis] = left[left_axis]
    free = (x for x in itertools.chain(left, right) if (x in left) != (x in right))
    output = "".join([batch, *(left[axis] for axis in left_shared), *free])
    subscripts = [
        batch * isinstance(operand, Tensor) + "".join(axes)
        for operand, axes in zip(operands, (left, right), strict=True)
    ]
    return apply_operator("Einsum", *operands, equation=f"{','.join(subscripts)}->{output}")
