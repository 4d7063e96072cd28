"""A CNN, and a wrapper that adds it to any network as an image encoder."""

import dataclasses
from typing import Annotated, Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import MinLen

from exjax.errors import InputError
from exjax.networks.layers import make_fan_in_initializer
from exjax.settings import Count, Settings
from exjax.types import Array, FrameStack
from exjax.utils.backend import is_cpu_backend

Sizes = Annotated[tuple[Count, ...], MinLen(1)]


def apply_convolution(x: Array, kernel: Array, stride: int) -> Array:
    """Convolves square images [batch, row, column, in] with `kernel` [row, column, in, out].

    There is no padding. On a CPU it is one matrix product of patches, because XLA's convolution
    gradient is 30 times slower inside a loop.
    """
    if not is_cpu_backend():
        layout = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(
            x, kernel, (stride, stride), "VALID", None, None, layout
        )
    starts = np.arange(0, x.shape[1] - len(kernel) + 1, stride)
    patch_indices = starts[:, None] + np.arange(len(kernel))
    weights = kernel.reshape(-1, kernel.shape[-1])
    patches = x[:, patch_indices[:, None, :, None], patch_indices[None, :, None, :]].reshape(
        -1, len(weights)
    )
    return (patches @ weights).reshape(len(x), len(starts), len(starts), -1)


class CNNConfig(Settings):
    """Convolutions with no padding, over all the frames of a stack. The default is TLDR's."""

    channels: Sizes = (32, 64, 64)  # Output channels of each layer.
    kernels: Sizes = (8, 4, 3)  # Kernel size of each layer.
    strides: Sizes = (4, 2, 1)  # Stride of each layer.
    activation: Literal["relu", "elu"] = "relu"  # The activation function.
    centered: bool = True  # Whether pixels lie in [−½, ½], or else in [0, 1].

    def check_consistency(self) -> None:
        if not len(self.channels) == len(self.kernels) == len(self.strides):
            raise InputError("channels, kernels and strides each need an entry for every layer")
        side = FrameStack.side
        for kernel, stride in zip(self.kernels, self.strides, strict=True):
            if kernel > side:
                raise InputError(f"a kernel of {kernel} does not fit the {side} pixels left to it")
            side = (side - kernel) // stride + 1


class CNNEncoder(nn.Module):
    """Maps images [..., depth, row, column, RGB], with values in [0, 255], to [..., features]."""

    cnn: CNNConfig

    @nn.compact
    def __call__(self, images: Array) -> Array:
        cnn, x = self.cnn, jnp.moveaxis(images, -4, -2)
        x = x.reshape(-1, *x.shape[-4:-2], x.shape[-2] * 3) / 255 - cnn.centered / 2
        for layer, (size, side) in enumerate(zip(cnn.channels, cnn.kernels, strict=True)):
            init = make_fan_in_initializer(side**2 * x.shape[-1])
            kernel = self.param(f"kernel_{layer}", init, (side, side, x.shape[-1], size))
            x = apply_convolution(x, kernel, cnn.strides[layer]) + self.param(
                f"bias_{layer}", init, (size,)
            )
            x = getattr(nn, cnn.activation)(x)
        return x.reshape(*images.shape[:-4], -1)


@dataclasses.dataclass(frozen=True)
class PixelEncoderSpec:
    """A CNN's configuration, and the layout of the images at the start of a network's input."""

    cnn: CNNConfig
    stack: FrameStack
    stacks: int


class PixelEncoderWrapper(nn.Module):
    """Calls `head` with CNN features in place of images. Observation and goal share the CNN."""

    pixel_encoder: PixelEncoderSpec
    head: nn.Module

    @nn.compact
    def __call__(self, inputs: Array, *other_inputs: Any) -> Array:
        stack = self.pixel_encoder.stack
        stacks = self.pixel_encoder.stacks
        batch_shape = inputs.shape[:-1]
        images, rest = jnp.split(inputs, [stacks * stack.depth * stack.image_size], axis=-1)
        images = images.reshape(*batch_shape, stacks, stack.depth, stack.side, stack.side, 3)
        features = CNNEncoder(self.pixel_encoder.cnn)(images).reshape(*batch_shape, -1)
        return self.head(jnp.concatenate([features, rest], -1), *other_inputs)


def add_pixel_encoder(pixel_encoder: PixelEncoderSpec | None, module: nn.Module) -> nn.Module:
    return module if pixel_encoder is None else PixelEncoderWrapper(pixel_encoder, module)
