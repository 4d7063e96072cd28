"""XLA options for exjax's own programs. No global setting is changed."""

import os
from typing import Any

import jax

_COMMANDS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
CUDA_OPTIONS: dict[str, Any] = {
    # With loops and conditionals recorded too, a chunk is one CUDA graph.
    "xla_gpu_enable_command_buffer": _COMMANDS,
    "xla_gpu_experimental_enable_horizontal_fusion": True,
    # A resumed process must choose the same kernels, so none is chosen by timing.
    "xla_gpu_exclude_nondeterministic_ops": True,
}
#: For programs that take longer to optimize than to run. Level 0 would fuse no multiply-add, and so
#: would round initial weights differently from the same code inside `make_train`.
FAST_COMPILE_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 1,
    "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",
}


def get_compiler_options(runs_once: bool = False) -> dict[str, Any]:
    """The `compiler_options` of `jax.jit` for a training program. `XLA_FLAGS` overrides each."""
    options = CUDA_OPTIONS if jax.default_backend() == "gpu" else {}
    options = options | (FAST_COMPILE_OPTIONS if runs_once else {})
    user_flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if f"--{name}" not in user_flags}
