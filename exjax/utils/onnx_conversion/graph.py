"""Expressions of ONNX operators on batched tensors, and their serialization as a model."""

import dataclasses
import graphlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = helper.make_opsetid("", 18)  # The first with bitwise operators.
BATCH_DIMENSION = "batch"


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """The output of `operator`. Arithmetic on tensors creates further ones."""

    operator: str
    inputs: Sequence[Tensor | np.ndarray] = ()
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    __array_ufunc__ = None

    def __add__(self, other: Any) -> Tensor:
        return apply_operator("Add", self, other)

    def __sub__(self, other: Any) -> Tensor:
        return apply_operator("Sub", self, other)

    def __mul__(self, other: Any) -> Tensor:
        return apply_operator("Mul", self, other)

    def __truediv__(self, other: Any) -> Tensor:
        return apply_operator("Div", self, other)

    def __and__(self, other: Any) -> Tensor:
        return apply_operator("BitwiseAnd", self, other)

    def __xor__(self, other: Any) -> Tensor:
        return apply_operator("BitwiseXor", self, other)


def get_storage_dtype(dtype: Any) -> type[np.generic]:
    """Returns bool, int64 or float32, the types that runtimes support for most operators."""
    if jax.dtypes.issubdtype(dtype, np.floating):
        return np.float32
    return np.bool_ if dtype == np.bool_ else np.int64


def apply_operator(operator: str, *inputs: Any, **attributes: Any) -> Tensor:
    """Each of `inputs` is a tensor, or a constant that is converted to its storage dtype."""

    def convert_constant(value: Any) -> np.ndarray:
        array = np.asarray(value)
        return array.astype(get_storage_dtype(array.dtype), copy=False)

    return Tensor(
        operator, [x if isinstance(x, Tensor) else convert_constant(x) for x in inputs], attributes
    )


def cast_tensor(tensor: Tensor, dtype: Any) -> Tensor:
    return apply_operator("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def reshape_rows(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns `tensor` with the shape [batch, *shape]."""
    return apply_operator("Reshape", tensor, [0, *shape])


def build_model(
    inputs: Mapping[str, tuple[Tensor, jax.ShapeDtypeStruct]],
    output_name: str,
    output: Tensor,
    output_row: jax.ShapeDtypeStruct,
) -> onnx.ModelProto:
    """Returns a model of the operators that `output` depends on. Equal constants are stored once.

    `inputs` maps each name to its placeholder, and to the shape and dtype of one row.
    """
    dependencies: dict[Tensor, list[Tensor]] = {}
    pending = [output]
    while pending:
        if (tensor := pending.pop()) not in dependencies:
            dependencies[tensor] = [x for x in tensor.inputs if isinstance(x, Tensor)]
            pending += dependencies[tensor]

    names = {tensor: name for name, (tensor, _) in inputs.items()}
    initializers: dict[Any, onnx.TensorProto] = {}

    def get_name(value: Tensor | np.ndarray) -> str:
        if isinstance(value, Tensor):
            return names[value]
        key = value.dtype, value.shape, value.tobytes()
        if key not in initializers:
            initializers[key] = numpy_helper.from_array(value, f"constant_{len(initializers)}")
        return initializers[key].name

    nodes: list[onnx.NodeProto] = []
    for tensor in graphlib.TopologicalSorter(dependencies).static_order():
        if tensor not in names:
            names[tensor] = output_name if tensor is output else f"tensor_{len(nodes)}"
            input_names = [get_name(x) for x in tensor.inputs]
            nodes.append(
                helper.make_node(tensor.operator, input_names, [names[tensor]], **tensor.attributes)
            )
    graph = helper.make_graph(
        nodes,
        output_name,
        [_make_value_info(name, row) for name, (_, row) in inputs.items()],
        [_make_value_info(output_name, output_row)],
        list(initializers.values()),
    )
    return helper.make_model(
        graph, opset_imports=[OPSET], ir_version=helper.find_min_ir_version_for([OPSET])
    )


def _make_value_info(name: str, row: jax.ShapeDtypeStruct) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(row.dtype)
    return helper.make_tensor_value_info(name, element_type, [BATCH_DIMENSION, *row.shape])
