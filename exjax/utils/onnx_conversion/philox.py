"""JAX's Philox 4x32 generator in ONNX operators, whose own random operators draw other numbers.

A 32-bit word is stored as an int64, and so is a key of two words.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from exjax.utils.onnx_conversion.graph import Tensor, apply_operator, cast_tensor, reshape_rows

WORD = 2**32
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)
ROUND_COUNT = 10


def pack_key(high: Any, low: Any) -> Any:
    """Returns the int64 of two words. The offset prevents overflow."""
    return (high - WORD // 2) * WORD + low


def fold_in_data(key: Tensor, data: Tensor | np.ndarray) -> Tensor:
    return pack_key(*_hash_counter(key, 0, data)[:2])


def split_key(key: Tensor, shape: Sequence[int]) -> Tensor:
    """Maps [batch] to [batch, *shape]."""
    return reshape_rows(fold_in_data(reshape_rows(key, [1]), np.arange(math.prod(shape))), shape)


def draw_words(key: Tensor, shape: Sequence[int], stream_count: int) -> list[Tensor]:
    """Maps [batch] to `stream_count` tensors of random words, each [batch, *shape]."""
    words = _hash_counter(reshape_rows(key, [1]), np.arange(math.prod(shape)), 0)
    size = len(words) // stream_count
    return [
        reshape_rows(functools.reduce(operator.xor, words[start : start + size]), shape)
        for start in range(0, len(words), size)
    ]


def reinterpret_as_float(word: Tensor) -> Tensor:
    """Returns the float32 with the bits of `word`, which must be a normal number."""
    significand = cast_tensor((word & 2**23 - 1) + 2**23, np.float32) / 2.0**23
    scales = np.outer([1, -1], 2.0 ** np.minimum(np.arange(256) - 127, 127)).ravel()
    return significand * apply_operator("Gather", scales, word / 2**23)


def _hash_counter(key: Tensor, second: Any, fourth: Any) -> list[Tensor]:
    """Returns the four words for the counter (0, `second`, 0, `fourth`)."""
    k0, k1 = _split_words(key)
    k0 += WORD // 2
    words: list[Any] = [0, second, 0, fourth]
    for _ in range(ROUND_COUNT):
        high0, low0 = _multiply_words(words[0], MULTIPLIERS[0])
        high1, low1 = _multiply_words(words[2], MULTIPLIERS[1])
        words = [k0 ^ high1 ^ words[1], low1, k1 ^ high0 ^ words[3], low0]
        k0, k1 = (k0 + KEY_INCREMENTS[0]) & WORD - 1, (k1 + KEY_INCREMENTS[1]) & WORD - 1
    return words


def _multiply_words(word: Any, multiplier: int) -> tuple[Any, Any]:
    """Returns the product's high and low words. word·(multiplier − 2³²) fits in an int64."""
    if isinstance(word, int):
        return divmod(word * multiplier, WORD)
    high, low = _split_words(word * (multiplier - WORD))
    return high + word, low


def _split_words(value: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `divmod(value, 2**32)`."""
    low = value & WORD - 1
    return (value - low) / WORD, low
