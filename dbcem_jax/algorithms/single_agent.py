"""TD3, DDPG and SAC: the agent is one actor-critic pair.

repeat:
    collect with the actor, with noise
    train the pair on the replay buffer
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from dbcem_jax.algorithms.base import AlgorithmFunctions, OffPolicyPhases, PhaseInputs
from dbcem_jax.algorithms.context import BuildContext
from dbcem_jax.algorithms.metrics import summarize_returns
from dbcem_jax.algorithms.off_policy import build_off_policy
from dbcem_jax.data.segment import Actors
from dbcem_jax.jax_utils.tree import tree_index
from dbcem_jax.learners.base import Learner
from dbcem_jax.learners.sac import SacLearner, sample_tanh_gaussian
from dbcem_jax.learners.td3 import Td3Learner
from dbcem_jax.learners.train_state import ActorCriticState
from dbcem_jax.types import Metrics, Params


def build_td3(
    context: BuildContext, learner_type: type[Td3Learner] = Td3Learner
) -> AlgorithmFunctions:
    """Builds TD3.

    Args:
        context: With `Td3Config` and `Td3Hyperparams`, or subclasses.
        learner_type: A subclass changes the losses.

    Returns:
        The algorithm.
    """
    learner = context.make_learner(learner_type)
    phases = _make_phases(learner, lambda agent: agent.actor.params, lambda h: h.action_noise)
    return build_off_policy(context, learner.actor, phases)


def build_sac(
    context: BuildContext, learner_type: type[SacLearner] = SacLearner
) -> AlgorithmFunctions:
    """Builds SAC.

    Args:
        context: With `OffPolicyConfig` and `SacHyperparams`, or subclasses.
        learner_type: A subclass changes the losses.

    Returns:
        The algorithm.
    """
    learner = context.make_learner(learner_type)
    # The actor scales unit noise itself.
    phases = _make_phases(learner, lambda agent: agent.actor.params["network"], lambda _: 1.0)

    def update(*arguments: Any) -> tuple[ActorCriticState, Metrics]:
        agent, metrics = phases.update(*arguments)
        return agent, metrics | {"temperature": jnp.exp(agent.actor.params["log_temperature"])}

    def sample_action(outputs: jax.Array, noise: jax.Array) -> jax.Array:
        return sample_tanh_gaussian(outputs, noise)[0]

    own_phases = phases._replace(update=update, explore_fn=sample_action)
    return build_off_policy(context, learner.actor, own_phases)


def _make_phases(
    learner: Learner[Any],
    params_fn: Callable[[ActorCriticState], Params],
    noise_std_fn: Callable[[Any], Any],
) -> OffPolicyPhases[ActorCriticState]:
    def get_actors(agent: ActorCriticState, inputs: PhaseInputs) -> Actors:
        params = tree_index(params_fn(agent), jnp.newaxis)
        return Actors.create(params, noise_std_fn(inputs.hyperparams))

    def update(
        agent: ActorCriticState, round_count: jax.Array, inputs: PhaseInputs
    ) -> tuple[ActorCriticState, Metrics]:
        sample_fn = inputs.sampler.make_sample_fn(inputs.hyperparams.discount)
        agent = learner.train(agent, sample_fn, inputs.hyperparams, inputs.key, round_count)
        return agent, agent.summarize_losses()

    return OffPolicyPhases(
        learner.init,
        get_actors,
        lambda agent, _actors, rollout, _inputs: (agent, summarize_returns(rollout.returns)),
        update,
        params_fn,
        can_average_params=True,
    )
