"""DBCEM's actor buffer: the best recent candidates, whose fitness decays with age."""

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from dbcem_jax.search.fitness_shaping import get_elite_count, replace_nan_fitness


class EliteBuffer(struct.PyTreeNode):
    candidates: jax.Array
    fitness: jax.Array

    def decay_fitness(self, alpha: ArrayLike, floor: ArrayLike = 0.0) -> "EliteBuffer":
        """f ← f - (1 - α)·|f|. The paper's α·f would raise a negative fitness.

        A fitness that is not negative decays toward `floor`. With 0, it would keep out every later
        candidate whose fitness is negative.
        """
        decayed = self.fitness * alpha + (1 - alpha) * floor
        return self.replace(
            fitness=jnp.where(self.fitness < 0, self.fitness * (2 - alpha), decayed)
        )

    def insert_candidates(
        self, candidates: jax.Array, fitness: jax.Array
    ) -> tuple["EliteBuffer", jax.Array]:
        """If any beats the worst elite, each in turn replaces the worst entry if it beats that.

        Returns:
            The buffer, and whether any beat the worst elite, that is, whether it evolved.
        """
        fitness = replace_nan_fitness(fitness)
        evolved = fitness.max() > jnp.sort(self.fitness)[-get_elite_count(len(self.fitness))]

        def insert(index: jax.Array, buffer: EliteBuffer) -> EliteBuffer:
            worst = jnp.argmin(buffer.fitness)
            is_inserted = evolved & (fitness[index] > buffer.fitness[worst])
            slot = jnp.where(is_inserted, worst, len(buffer.fitness))
            return EliteBuffer(
                buffer.candidates.at[slot].set(candidates[index], mode="drop"),
                buffer.fitness.at[slot].set(fitness[index], mode="drop"),
            )

        return jax.lax.fori_loop(0, len(fitness), insert, self), evolved
