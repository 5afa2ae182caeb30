"""CEM-TD3 (Pourchot and Sigaud 2019): CEM, with half of each generation trained by one critic.

repeat:
  get_actors:      the generation collects
  record_fitness:  refit the Gaussian to its better half
  update:          sample a mirrored generation; train half of it in sequence with the critic
result:          the Gaussian's mean
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from dbcem_jax.algorithms.base import AlgorithmFunctions, OffPolicyPhases, PhaseInputs
from dbcem_jax.algorithms.context import BuildContext
from dbcem_jax.algorithms.dbcem_td3 import SCHEDULES
from dbcem_jax.algorithms.metrics import compute_diversity, summarize_returns
from dbcem_jax.algorithms.off_policy import build_off_policy
from dbcem_jax.config.algorithms import CemTd3Config
from dbcem_jax.data.segment import Actors, Rollout
from dbcem_jax.jax_utils.tree import ravel_tree
from dbcem_jax.learners.td3 import Td3Learner
from dbcem_jax.learners.train_state import ActorCriticState, TrainState
from dbcem_jax.search.cem import Gaussian
from dbcem_jax.types import Metrics, Params


class CemTd3Agent(struct.PyTreeNode):
    gaussian: Gaussian
    critic: TrainState
    actor_opt_state: optax.OptState | None
    """Passed from each trained actor to the next, with `keep_optimizer_state`."""
    candidates: jax.Array
    """The parameter vectors of the generation that collects next, the trained half first."""


def build_cem_td3(
    context: BuildContext, learner_type: type[Td3Learner] = Td3Learner
) -> AlgorithmFunctions:
    config: CemTd3Config = context.config
    learner = context.make_learner(learner_type)
    actor, half = learner.actor, config.population // 2

    def init(key: jax.Array, hyperparams: Any) -> CemTd3Agent:
        pair_key, sample_key = jax.random.split(key)
        pair = learner.init(pair_key, hyperparams)
        gaussian = Gaussian.create(ravel_tree(pair.actor.params), hyperparams.initial_variance)
        candidates = gaussian.sample(sample_key, config.population, mirrored=True)
        opt_state = pair.actor.opt_state if config.keep_optimizer_state else None
        return CemTd3Agent(gaussian, pair.critic, opt_state, candidates)

    def get_actors(agent: CemTd3Agent, inputs: PhaseInputs) -> Actors:
        params = jax.vmap(actor.unravel)(agent.candidates)
        return Actors.create(params, inputs.hyperparams.action_noise)

    def get_trained_actors(agent: CemTd3Agent) -> Params:
        return jax.vmap(actor.unravel)(agent.candidates[:half])

    def record_fitness(
        agent: CemTd3Agent, actors: Actors, rollout: Rollout, inputs: PhaseInputs
    ) -> tuple[CemTd3Agent, Metrics]:
        final_variance = inputs.hyperparams.final_variance
        gaussian = agent.gaussian.refit(
            agent.candidates, rollout.fitness, final_variance, config.divide_variance
        )
        return agent.replace(gaussian=gaussian), {
            "diversity": compute_diversity(learner, get_trained_actors(agent), inputs),
            **summarize_returns(rollout.returns),
            **gaussian.summarize(),
        }

    def update(
        agent: CemTd3Agent, round_count: jax.Array, inputs: PhaseInputs
    ) -> tuple[CemTd3Agent, Metrics]:
        hyperparams, (sample_key, train_key) = inputs.hyperparams, jax.random.split(inputs.key)
        sample_fn = inputs.sampler.make_sample_fn(hyperparams.discount)

        def train_actor(carry: Any, row: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
            (opt_state, critic), (vector, key) = carry, row
            sampled = learner.init_actor(actor.unravel(vector), hyperparams)
            pair = ActorCriticState(sampled.with_opt_state(opt_state), critic)
            pair = learner.train(pair, sample_fn, hyperparams, key, round_count, half)
            opt_state = pair.actor.opt_state if config.keep_optimizer_state else None
            return (opt_state, pair.critic), (
                ravel_tree(pair.actor.params),
                pair.summarize_losses(),
            )

        vectors = agent.gaussian.sample(sample_key, config.population, mirrored=True)
        (opt_state, critic), (trained, losses) = jax.lax.scan(
            train_actor,
            (agent.actor_opt_state, agent.critic),
            (vectors[:half], jax.random.split(train_key, half)),
        )
        agent = CemTd3Agent(agent.gaussian, critic, opt_state, vectors.at[:half].set(trained))
        return agent, jax.tree.map(jnp.mean, losses)

    phases = OffPolicyPhases(
        init,
        get_actors,
        record_fitness,
        update,
        get_actor_params=lambda agent: actor.unravel(agent.gaussian.mean),
        get_population=get_trained_actors,
        schedules={"final_variance": SCHEDULES["final_variance"]},
        can_average_params=True,
        actors_per_critic=half,
    )
    return build_off_policy(context, actor, phases)
