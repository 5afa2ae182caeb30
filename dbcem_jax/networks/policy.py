"""An actor's parameters, with all that it takes to map a raw observation to an action."""

import dataclasses
import functools

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from dbcem_jax.envs.observations import Observation
from dbcem_jax.envs.spaces import Discrete, Spaces
from dbcem_jax.errors import InputError
from dbcem_jax.jax_utils.tree import get_batch_size, group_rows, ungroup_rows, unravel_tree
from dbcem_jax.networks.normalization import RunningStatistics
from dbcem_jax.types import Params


# It hashes by identity, so that `jax.jit(policy)` works.
class Policy(struct.PyTreeNode, eq=False):
    """A deterministic policy. It is a pytree, and works under `jit` and `vmap`."""

    params: Params
    observation_statistics: RunningStatistics | None
    """None leaves observations unnormalized."""
    network: nn.Module = struct.field(pytree_node=False)
    spaces: Spaces = struct.field(pytree_node=False)

    def __call__(self, observation: Observation) -> jax.Array:
        """Computes the action.

        Args:
            observation: A raw observation, or a batch of them.

        Returns:
            The action in the environment's own units, with the same batch axes.
        """
        return _act(self, self.spaces.get_parts(observation))

    def normalize(self, flat: jax.Array) -> jax.Array:
        statistics = self.observation_statistics
        return flat if statistics is None else statistics.normalize(flat)

    # Full precision gives the same actions on every device.
    @jax.default_matmul_precision("highest")
    def apply(self, flat: jax.Array) -> jax.Array:
        inputs = self.spaces.select_actor_inputs(self.normalize(flat))
        return jnp.asarray(self.network.apply(self.params, inputs))

    def apply_per_actor(self, flat: jax.Array) -> jax.Array:
        # With stacked parameters, row i goes to actor i modulo their count.
        rows = group_rows(flat, get_batch_size(self.params))
        if rows.shape[1] == 1:
            # On a CPU, XLA multiplies two rows by a matrix up to 15 times faster than one.
            rows = jnp.repeat(rows, 2, axis=1)
        statistics = self.observation_statistics  # Shared, or stacked too.
        axis = 0 if statistics and statistics.count.ndim else None
        apply_fn = jax.vmap(
            lambda p, s, rows: self.replace(params=p, observation_statistics=s).apply(rows),
            (0, axis, 0),
        )
        return ungroup_rows(apply_fn(self.params, statistics, rows), len(flat))

    def squash(self, outputs: jax.Array) -> jax.Array:
        # The action in [-1, 1], or a score for each discrete action.
        outputs = outputs[..., : self.spaces.actions.size]
        return outputs if isinstance(self.spaces.actions, Discrete) else jnp.tanh(outputs)

    def get_normalized_action(self, flat: jax.Array) -> jax.Array:
        return self.squash(self.apply(flat))


def require_policy(policy: object) -> Policy:
    if not isinstance(policy, Policy):
        raise InputError(f"policy is a {type(policy).__name__}. Get it with algo.policy(state).")
    try:
        jax.eval_shape(policy.apply, np.zeros((1, policy.spaces.observation_size), np.float32))
    except (flax.errors.FlaxError, TypeError, ValueError) as error:
        raise InputError(
            "the parameters of policy do not fit its network. From a batch of policies, select "
            "one with jax.tree.map(lambda leaf: leaf[index], policy)."
        ) from error
    return policy


@jax.jit
def _act(policy: Policy, parts: list[ArrayLike]) -> jax.Array:
    flat = policy.spaces.concatenate_parts(parts)
    actions = policy.get_normalized_action(flat.reshape(-1, flat.shape[-1]))
    return policy.spaces.actions.denormalize_action(actions.reshape(*flat.shape[:-1], -1))


@dataclasses.dataclass(frozen=True, eq=False)
class ActorModel:
    """An actor's architecture, without parameters."""

    network: nn.Module
    spaces: Spaces
    normalize_observations: bool

    def init(self, key: jax.Array) -> Params:
        """Initializes an actor.

        Args:
            key: PRNG key.

        Returns:
            Its parameters.
        """
        return self.network.init(key, jnp.zeros((1, len(self.spaces.actor_columns)), jnp.float32))

    def build_policy(self, params: Params, statistics: RunningStatistics | None = None) -> Policy:
        """Combines parameters with this architecture.

        Args:
            params: From `init`.
            statistics: Of the observations. Used if the config normalizes them.

        Returns:
            The policy.
        """
        statistics = statistics if self.normalize_observations else None
        return Policy(params, statistics, self.network, self.spaces)

    def unravel(self, vector: jax.Array) -> Params:
        return unravel_tree(vector, self.param_shapes)

    @functools.cached_property
    def param_shapes(self) -> Params:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    @property
    def param_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.param_shapes))
