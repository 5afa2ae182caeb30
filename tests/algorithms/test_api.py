"""`make_algorithm` with the user's own optimizers and networks."""

import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dbcem_jax as dj
from dbcem_jax.storage import checkpoints
from dbcem_jax.storage.run_directory import RunDirectory
from dbcem_jax.testing import make_small_algorithm, make_target_env
from dbcem_jax.training.restore import restore_algorithm


class WithState(nn.Module):
    layer_fn: object

    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(self.layer_fn()(x))


class WithFlag(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(1)(x)


@pytest.mark.parametrize("role", ["actor", "critic"])
@pytest.mark.parametrize(
    ("network", "message"),
    [
        (WithState(lambda: nn.Dropout(0.1, deterministic=False)), "as Dropout does"),
        (WithState(lambda: nn.Dropout(0.1)), "no Dropout"),
        (WithState(lambda: nn.BatchNorm(use_running_average=False)), "Use nn.LayerNorm"),
        (WithState(lambda: nn.BatchNorm(use_running_average=True)), "Use nn.LayerNorm"),
        (WithFlag(), "no other argument"),
        (nn.Dense(51), r"End it with nn.Dense\(1\)"),
        (nn.Dense(1, dtype=jnp.bfloat16), "expected float32"),
        (nn.Dense, "an instance of flax.linen.Module"),
    ],
)
def test_untrainable_network_is_rejected(role, network, message):
    with pytest.raises(dj.InputError, match=f"^{role} .*{message}"):
        dj.make_algorithm("td3", make_target_env(), **{role: network})


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sac", {"actor": nn.Dense(1)}, r"nn.Dense\(2\)"),
        ("cem", {"critic": nn.Dense(1)}, "cem has no critic"),
        ("ncnes", {"optimizer": optax.adam(1)}, "ncnes has no (actor|critic)_optimizer"),
        ("td3", {"actor": nn.Dense(1), "actor_layers": 8}, "actor_layers has no effect"),
        ("td3", {"critic": nn.Dense(1), "dynamics_hidden_size": 8}, "your own critic"),
        ("td3", {"optimizer": optax.adam(1), "whiten": True}, "whiten has no effect"),
        ("td3", {"actor_optimizer": optax.adam(1), "actor_learning_rate": 1}, "no effect"),
        ("td3", {"optimizer": optax.adam(1), "anneal_steps": 9}, "replace all annealing"),
        ("td3", {"optimizer": optax.adam}, "such as optax.adam"),
        ("td3", {"batch_size": optax.constant_schedule(8)}, "batch_size is static"),
    ],
)
def test_argument_without_effect_is_rejected(name, options, message):
    with pytest.raises(dj.InputError, match=message):
        dj.make_algorithm(name, make_target_env(), **options)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lion(optax.cosine_decay_schedule(1e-3, 100)),
        optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.9),
        optax.MultiSteps(optax.adam(1e-3), 2),
        optax.apply_if_finite(optax.adafactor(1e-3), 3),
        optax.chain(optax.adam(1e-3), optax.contrib.reduce_on_plateau()),
        optax.contrib.muon(1e-3),
    ],
)
def test_optax_optimizer_keeps_state_types(optimizer):
    algo = make_small_algorithm("dbcem-td3", make_target_env(), optimizer=optimizer)
    assert jax.eval_shape(algo.step, algo.state_shapes)[0] == algo.state_shapes


def test_optimizers_apply_to_their_own_network_and_are_checked_on_resume(tmp_path):
    def make_algo(learning_rate):
        optimizers = {
            "actor_optimizer": optax.set_to_zero(),
            "critic_optimizer": optax.sgd(learning_rate),
        }
        return make_small_algorithm("td3", make_target_env(), **optimizers)

    dj.train(
        make_algo(0.01), 400, directory=tmp_path, checkpoint_every=300, eval_every=300, quiet=True
    )
    last = checkpoints.load_newest(tmp_path / "checkpoints")
    shutil.rmtree(tmp_path / "checkpoints" / str(last.number))
    first = checkpoints.load_newest(tmp_path / "checkpoints").arrays
    actor, critic = (f"agent.{role}.params.params.Dense_0.kernel" for role in ("actor", "critic"))
    np.testing.assert_array_equal(first[actor], last.arrays[actor])
    assert not np.array_equal(first[critic], last.arrays[critic])
    with pytest.raises(dj.InputError, match="code of your critic_optimizer"):
        dj.resume(tmp_path, algo=make_algo(0.02))
    with pytest.raises(dj.InputError, match="own parts"):
        dj.resume(tmp_path, algo=make_small_algorithm("td3", make_target_env()))
    restore_algorithm(RunDirectory(tmp_path).read_config(), make_algo(0.01), None, False)


def test_float32_updates_have_full_precision_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    algo = make_small_algorithm("td3", make_target_env(), precision="float32")
    lines = jax.jit(algo.step).lower(algo.state_shapes).as_text().splitlines()
    matmuls = [line for line in lines if "stablehlo.dot_general" in line]
    assert matmuls
    assert all("HIGHEST, HIGHEST" in line for line in matmuls)
