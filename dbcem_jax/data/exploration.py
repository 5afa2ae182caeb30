"""Early exploration: slowly varying noise in some environments, and short episodes in the rest.

The noise reaches states that independent noise never does. The short episodes keep the replay
buffer from filling with what follows an early accident, such as a robot on its back.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from dbcem_jax.data.collector import CollectorState

CORRELATION_STEPS = 15
"""Over so many steps, the noise's autocorrelation decays to 1/e."""
ENV_FRACTION = 0.25
INITIAL_EPISODE_STEPS = 25
"""With 100, HalfCheetah learns to run on its nose or its back in about a third of the runs."""


def plan_exploration(
    collector: CollectorState | None, key: jax.Array, shape: tuple[int, ...], progress: jax.Array
) -> tuple[CollectorState | None, jax.Array]:
    """Shortens the collector's episodes, and samples the next noise in `[envs, steps, actions]`."""
    previous = collector.correlated_noise if collector else jnp.zeros(shape[::2], jnp.float32)
    noise = sample_correlated_noise(key, previous, shape[1])
    if collector:
        envs = collector.envs.replace(
            time_limits=limit_episodes(collector.envs.time_limits, progress)
        )
        collector = collector.replace(envs=envs, correlated_noise=noise[:, -1])
    return collector, jnp.maximum(1 - progress, 0) * noise


def sample_correlated_noise(key: jax.Array, previous: jax.Array, step_count: int) -> jax.Array:
    """Continues a first-order autoregressive process in the first `ENV_FRACTION` of environments.

    Args:
        key: PRNG key.
        previous: Its last values, `[num_envs, action_size]`.
        step_count: How many more to sample.

    Returns:
        `[num_envs, step_count, action_size]`: standard normal in those environments, else 0.
    """
    num_envs, correlation = len(previous), math.exp(-1 / CORRELATION_STEPS)
    count = _count_noisy_envs(num_envs)

    def step(noise: jax.Array, normal: jax.Array) -> tuple[jax.Array, jax.Array]:
        noise = correlation * noise + math.sqrt(1 - correlation**2) * normal
        return noise, noise

    normals = jax.random.normal(key, (step_count, *previous[:count].shape), jnp.float32)
    noise = jax.lax.scan(step, previous[:count], normals)[1].swapaxes(0, 1)
    return jnp.pad(noise, [(0, num_envs - count), (0, 0), (0, 0)])


def limit_episodes(time_limits: jax.Array, progress: jax.Array) -> jax.Array:
    """Lowers the limits of the environments without noise. `progress` is in `exploration_steps`."""
    indices = np.arange(len(time_limits)) - _count_noisy_envs(len(time_limits))
    # Unequal limits keep the environments at different phases of their episodes.
    factors = np.float32(1 + indices / len(indices))
    limits = factors * INITIAL_EPISODE_STEPS * 4 ** jnp.minimum(progress**2, 10)
    return jnp.where(indices < 0, time_limits, jnp.minimum(time_limits, limits).astype(jnp.int32))


def _count_noisy_envs(num_envs: int) -> int:
    return math.ceil(ENV_FRACTION * num_envs)
