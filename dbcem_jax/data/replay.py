"""A ring buffer of n-step transitions."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from dbcem_jax.data.segment import Segment
from dbcem_jax.envs.base import Spaces
from dbcem_jax.jax_utils.tree import tree_concatenate, tree_index


class Transitions(struct.PyTreeNode):
    observation: jax.Array
    action: jax.Array
    rewards: jax.Array
    """The next n rewards, zero past the episode's end. Unsummed, to suit any discount."""
    horizon: jax.Array
    """How many steps later `next_observation` came: n, or fewer at the episode's end."""
    continues: jax.Array
    """0 if the episode terminated there, else 1. A time limit does not terminate."""
    next_observation: jax.Array

    def compute_td_terms(self, discount: jax.Array | float) -> tuple[jax.Array, jax.Array]:
        """Σᵢ discountⁱ rᵢ, and the weight of the next observation's value."""
        powers = discount ** jnp.arange(self.rewards.shape[-1], dtype=jnp.float32)
        return jnp.sum(powers * self.rewards, axis=-1), self.continues * discount**self.horizon


class ReplayBufferState(struct.PyTreeNode):
    rows: jax.Array
    """A transition is one row, so that a mini-batch is one gather."""
    insert_count: jax.Array
    """How many transitions were ever inserted."""
    pending: Segment | None
    """The last `n_step - 1` steps, which wait for their successors. None for whole episodes."""
    widths: tuple[int, ...] = struct.field(pytree_node=False)

    @classmethod
    def empty(
        cls, capacity: int, spaces: Spaces, n_step: int, num_envs: int | None = None
    ) -> "ReplayBufferState":
        """`num_envs` is None if no episode continues from one segment into the next."""
        sizes = spaces.observation_size, spaces.actions.size
        widths = (*sizes, n_step, 1, 1, spaces.observation_size)
        pending = Segment.empty((n_step - 1, num_envs), *sizes) if num_envs and n_step > 1 else None
        return cls(jnp.zeros((capacity, sum(widths)), jnp.float32), jnp.int32(0), pending, widths)

    @property
    def capacity(self) -> int:
        return self.rows.shape[-2]

    @property
    def size(self) -> jax.Array:
        return jnp.minimum(self.insert_count, self.capacity)

    def trim(self) -> "ReplayBufferState":
        """Drops the unused rows of a host copy, which may have leading batch axes."""
        return self.replace(rows=self.rows[..., : max(int(self.insert_count.max()), 1), :])

    def pad(self, capacity: int) -> "ReplayBufferState":
        """Inverts `trim`."""
        padding = [(0, 0)] * (self.rows.ndim - 2) + [(0, max(capacity - self.capacity, 0)), (0, 0)]
        return self.replace(rows=np.pad(self.rows, padding))

    def add(self, segment: Segment) -> "ReplayBufferState":
        """Inserts a transition for each valid step whose next `n_step` steps are known."""
        (step_count, num_envs), n_step = segment.valid.shape, self.widths[2]
        if self.pending is None:
            padding = Segment.empty((n_step - 1, num_envs), *self.widths[:2])
            steps, pending = tree_concatenate(segment, padding), None
        else:
            steps = tree_concatenate(self.pending, segment)
            # A non-finite step is never read, and is not kept either.
            pending = jax.tree.map(jnp.nan_to_num, tree_index(steps, slice(step_count, None)))

        # Whether the step at each offset is valid and in the same episode as the first.
        window = np.arange(step_count)[:, None] + np.arange(n_step)
        done = (steps.terminated | steps.truncated)[window]
        is_cut = ~steps.valid[window] | jnp.pad(done[:, :-1], [(0, 0), (1, 0), (0, 0)])
        included = jnp.cumsum(is_cut, axis=1) == 0
        horizon = included.sum(axis=1, dtype=jnp.int32)
        last = (window[:, :1] + jnp.maximum(horizon - 1, 0), np.arange(num_envs))
        columns = [
            steps.observation[:step_count],
            steps.action[:step_count],
            jnp.where(included, steps.reward[window], 0).swapaxes(1, 2),
            horizon[..., None],
            ~steps.terminated[last][..., None],
            steps.next_observation[last],
        ]
        rows = jnp.concatenate(columns, axis=-1, dtype=jnp.float32).reshape(-1, sum(self.widths))

        valid = steps.valid[:step_count].ravel()
        order = self.insert_count + jnp.cumsum(valid, dtype=jnp.int32) - 1
        insert_count = self.insert_count + valid.sum(dtype=jnp.int32)
        kept = valid & (order >= insert_count - self.capacity)
        indices = jnp.where(kept, order % self.capacity, self.capacity)
        rows = self.rows.at[indices].set(rows, mode="drop")
        return self.replace(rows=rows, insert_count=insert_count, pending=pending)

    def sample(self, key: jax.Array, count: int, recency: float = 1.0) -> Transitions:
        """Samples with replacement. The age is size · u^recency, for u uniform in [0, 1)."""
        if recency == 1:
            return self.get_by_age(jax.random.randint(key, (count,), 0, self.size, jnp.int32))
        ages = jax.random.uniform(key, (count,), jnp.float32) ** recency * self.size
        return self.get_by_age(jnp.minimum(ages.astype(jnp.int32), self.size - 1))

    def get_by_age(self, age: jax.Array) -> Transitions:
        """The transitions that were inserted `age` transitions before the newest."""
        rows = self.rows[(self.insert_count - 1 - age) % self.capacity]
        observation, action, rewards, horizon, continues, next_observation = jnp.split(
            rows, np.cumsum(self.widths[:-1]), axis=-1
        )
        return Transitions(
            observation, action, rewards, horizon[..., 0], continues[..., 0], next_observation
        )
