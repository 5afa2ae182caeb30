"""The convolutional actor for stacked frames, and its virtual batch normalization."""

import flax.linen as nn
import jax

from dbcem_jax.networks.mlp import ACTIVATIONS, NORM_EPSILON
from dbcem_jax.types import Params

KERNEL_SIZES, STRIDES = (8, 4, 3), (4, 2, 1)
MIN_FRAME_SIZE = 36


class NatureCNN(nn.Module):
    """Mnih et al. 2015: up to three convolutions over stacked frames, then dense layers."""

    frames: tuple[int, ...]
    """Their count, height and width. Pixels run from 0 to 255."""
    hidden: tuple[int, ...]
    outputs: int
    activation: str = "relu"
    channels: tuple[int, ...] = (32, 64, 64)

    def setup(self) -> None:
        shapes = zip(self.channels, KERNEL_SIZES, STRIDES, strict=False)
        convolutions = [nn.Conv(n, (size, size), stride, "VALID") for n, size, stride in shapes]
        self.layers = [*convolutions, *map(nn.Dense, self.hidden)]
        self.head = nn.Dense(self.outputs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self._to_images(x)
        for layer in self.layers:
            x = ACTIVATIONS[self.activation](self._apply_layer(layer, x))
        return self.head(x)

    def fold_batch_norm(self, reference: jax.Array) -> Params:
        """Folds virtual batch normalization into the parameters, so that rollouts need none.

        Over the `reference` observations, each hidden feature then has standard deviation 1, and
        its old bias as its mean.
        """
        x, layers = self._to_images(reference), {}
        for layer in self.layers:
            preactivations = self._apply_layer(layer, x)
            kernel, bias = (layer.variables["params"][name] for name in ("kernel", "bias"))
            rows = preactivations.reshape(-1, len(bias))
            mean, gain = rows.mean(axis=0), jax.lax.rsqrt(rows.var(axis=0) + NORM_EPSILON)
            layers[layer.name] = {"kernel": kernel * gain, "bias": (bias - mean) * gain + bias}
            x = ACTIVATIONS[self.activation]((preactivations - mean) * gain + bias)
        return {"params": {**self.variables["params"], **layers}}

    @nn.nowrap
    def _to_images(self, flat: jax.Array) -> jax.Array:
        return flat.reshape(-1, *self.frames).transpose(0, 2, 3, 1) / 255

    @nn.nowrap
    def _apply_layer(self, layer: nn.Module, x: jax.Array) -> jax.Array:
        return layer(x.reshape(len(x), -1) if isinstance(layer, nn.Dense) else x)
