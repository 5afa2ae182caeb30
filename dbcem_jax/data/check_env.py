"""Runs an environment with random actions, and reports what is wrong with it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dbcem_jax.data.episodes import run_episodes
from dbcem_jax.envs.base import Env, require_env
from dbcem_jax.jax_utils.host_callback import reraise_callback_errors
from dbcem_jax.jax_utils.tree import get_named_leaves

_EPISODE_COUNT = 4


@reraise_callback_errors()
def check_env(env: Env) -> list[str]:
    """Runs a few episodes of random actions, and prints what is wrong.

    It finds non-finite values, shapes that change, an ignored seed, actions with no effect, and
    rewards that are always zero.

    Args:
        env: The environment.

    Returns:
        One message for each problem.
    """
    problems = _find_type_problems(require_env(env)) or _find_episode_problems(env)
    print("\n".join(problems) or "No problem found.")
    return problems


def _find_type_problems(env: Env) -> list[str]:
    state, observation = jax.eval_shape(env.reset_env, jax.random.key(0))
    action = env.spaces.actions.denormalize_action(jnp.zeros(env.spaces.actions.size, jnp.float32))
    next_state, timestep = jax.eval_shape(env.step_env, state, action, jnp.array(True))
    problems = [
        f"The {name} has shape {value.shape}. It must be a single value."
        for name, value in [("reward", timestep.reward), ("termination flag", timestep.terminated)]
        if value.size != 1
    ]
    for name, at_reset, at_step in [
        ("state", state, next_state),
        ("observation", observation, timestep.observation),
    ]:
        before, after = _get_leaf_types(at_reset), _get_leaf_types(at_step)
        problems += [
            f"reset gives the {f'{name} {path}'.strip()} as {before.get(path, 'missing')}, but "
            f"step as {after.get(path, 'missing')}. Both must give the same shapes and types."
            for path in before | after
            if before.get(path) != after.get(path)
        ]
    return problems


def _get_leaf_types(tree: Any) -> dict[str, str]:
    leaves = get_named_leaves(tree)
    return {path: f"{leaf.dtype}{list(leaf.shape)}" for path, leaf in leaves.items()}


def _find_episode_problems(env: Env) -> list[str]:
    reset_key, action_key = jax.random.split(jax.random.key(0))
    shape = (2, env.time_limit, _EPISODE_COUNT, env.spaces.actions.size)
    actions, other_actions = jax.random.uniform(action_key, shape, jnp.float32, -1, 1)

    @jax.jit
    def run_actions(actions: jax.Array) -> Any:
        return run_episodes(
            env, lambda _, time: actions[time], jax.random.split(reset_key, _EPISODE_COUNT), True
        )

    first, repeated, other = (
        jax.device_get(run_actions(a)) for a in (actions, actions, other_actions)
    )
    if first.is_nonfinite.any():
        return [
            f"Step {first.lengths[first.is_nonfinite].min() + 1} of an episode gave NaN, "
            "infinity or a value beyond 1e15. Training would drop the rest of such episodes."
        ]

    def get_transitions(episodes: Any) -> np.ndarray:
        steps = episodes.steps
        rows = np.dstack([steps.observations[:, :-1], steps.observations[:, 1:], steps.rewards])
        return rows[np.asarray(episodes.valid_mask)]

    problems = []
    if not np.array_equal(get_transitions(first), get_transitions(repeated)):
        problems.append(
            "The same seed and actions gave different episodes, so runs will not repeat or resume "
            "exactly. Call super().reset(seed=seed), and draw only from self.np_random."
        )
    elif np.array_equal(get_transitions(first), get_transitions(other)):
        problems.append("Other actions gave the same episodes, so actions seem to have no effect.")
    if not get_transitions(first)[:, -1].any():
        problems.append(
            "Random actions earned no reward at all, so learning has little to start on."
        )
    return problems
