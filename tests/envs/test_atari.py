"""Atari games and their convolutional actor."""

import sys

import imageio.v2 as imageio
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dbcem_jax as dj
from dbcem_jax.cli.main import main
from dbcem_jax.data.episodes import run_episodes
from dbcem_jax.networks.cnn import NatureCNN
from dbcem_jax.testing import make_target_env

AtariVectorEnv = pytest.importorskip("ale_py.vector_env").AtariVectorEnv
AtariGame = pytest.importorskip("dbcem_jax.envs.adapters.atari_game").AtariGame
onnxruntime = pytest.importorskip("onnxruntime")


@pytest.mark.parametrize("rom", ["beam_rider", "air_raid"])  # The second has a taller screen.
def test_episode_matches_vector_environment(rom):
    env = dj.make_env(f"Atari:{rom.title()}", time_limit=400)
    for key in jax.random.split(jax.random.key(1), 30):  # Until the no-ops are whole steps.
        seed = int(jax.random.bits(key, (1,), jnp.uint32)[0])
        noop_count = np.random.default_rng(seed).integers(6, 30, endpoint=True)
        if noop_count % 4 == 0:
            break
    actions = np.random.default_rng(0).integers(6, size=(400, 1))
    actions[0] = 1  # FIRE, which we may press.
    ours = run_episodes(
        env,
        lambda _, time: jax.nn.one_hot(actions, env.spaces.actions.size)[time],
        key[None],
        record=True,
    )

    emulator = AtariVectorEnv(rom, 1, noop_max=0, use_fire_reset=False, reward_clipping=False)
    emulator.reset(seed=0)
    sequence = np.concatenate([np.zeros((noop_count // 4, 1), int), actions])
    stacks, rewards, *_ = zip(*map(emulator.step, sequence), strict=True)
    expected = np.reshape(stacks[-397:], (397, -1))
    np.testing.assert_allclose(ours.steps.observations[0, -397:], expected, atol=1)
    assert ours.returns[0] == np.sum(rewards) >= 25  # A hit, unclipped.


@pytest.mark.parametrize("rom", ["seaquest", "beam_rider"])
def test_episode_does_not_depend_on_earlier_ones(rom):
    game = AtariGame(rom)

    def run_episode(seed):
        actions = np.random.default_rng(seed).integers(game.action_space.n, size=150)
        return [game.reset(seed=seed)[0], *(game.step(action)[0] for action in actions)]

    first, other, repeated = map(run_episode, (1, 2, 1))
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_game_that_needs_fire_ends_without_it():
    game = AtariGame("breakout")
    game.reset(seed=0)
    assert any(game.step(0)[2] for _ in range(200))


def test_paper_starts_as_the_authors_code_does():
    env = dj.make_env("atari:freeway", time_limit=2)
    algo = dj.make_algorithm("ncnes", env, "paper", actor_layers=1, convolution_channels=1)
    gaussians = algo.init(jax.random.key(0)).search.distribution
    np.testing.assert_array_equal(gaussians.variances, 4)
    quantiles = np.quantile(gaussians.means, [0, 0.25, 0.75, 1])
    np.testing.assert_allclose(quantiles, [-10, -5, 5, 10], atol=0.7)


def test_parameter_count_matches_article():
    algo = dj.make_algorithm("ncnes", dj.make_env("atari:freeway"), "paper")
    assert (
        sum(
            leaf.size
            for leaf in jax.tree.leaves(jax.eval_shape(algo.policy, algo.state_shapes).params)
        ),
        algo.workload.max_steps_per_iteration,
    ) == (1_685_667, 75 * 5 * 27_000)


def test_folded_batch_norm_centers_features_on_bias():
    network, keys = NatureCNN((2, 44, 44), (8,), 3), jax.random.split(jax.random.key(0))
    reference = jax.random.uniform(keys[0], (32, 2 * 44 * 44), maxval=255)
    params = jax.tree.map(lambda leaf: leaf + 0.01, network.init(keys[1], reference))
    folded = network.apply(params, reference, method=NatureCNN.fold_batch_norm)
    observations = network.apply(folded, reference, capture_intermediates=True)[1]["intermediates"]
    for index in range(4):
        (sums,) = observations[f"layers_{index}"]["__call__"]
        sums = sums.reshape(-1, sums.shape[-1])
        np.testing.assert_allclose(sums.mean(axis=0), 0.01, atol=1e-3)
        np.testing.assert_allclose(sums.std(axis=0), 1, atol=1e-3)


def test_run_counts_truncated_steps_and_supports_eval_export_and_video(tmp_path, capsys):
    env = dj.make_env("atari:freeway", time_limit=12)
    algo = dj.make_algorithm(
        "ncnes", env, distributions=2, samples=2, train_time_limit=5, actor_layers=8
    )
    run = dj.train(algo, steps=50, directory=tmp_path / "run", eval_episodes=1, quiet=True)
    assert run.final[0].env_steps == 5 + 2 * (4 + 4) * 5  # The reference, and two generations.
    assert not env.game._active_episodes  # A cut episode gives its emulator back.

    main(["eval", str(run.directory), "--episodes", "1"])
    assert "seed 0: return 0.0" in capsys.readouterr().out
    main(["video", str(run.directory), "--output", str(tmp_path / "game.gif")])
    assert imageio.mimread(tmp_path / "game.gif")[0].shape[:2] == (336, 336)
    main(["export", str(run.directory), "--output", str(tmp_path / "game.onnx")])
    frames = np.random.default_rng(0).integers(256, size=(24, 4, 84, 84)).astype(np.float32)
    (actions,) = onnxruntime.InferenceSession(tmp_path / "game.onnx").run(
        None, {"observation": frames}
    )
    np.testing.assert_array_equal(actions, dj.load_policy(run.directory)(jnp.asarray(frames)))
    assert len(set(actions)) > 1


def test_bad_input_is_rejected(monkeypatch):
    with pytest.raises(dj.InputError, match="Did you mean freeway"):
        dj.make_env("atari:freway")
    with pytest.raises(dj.InputError, match="one player"):
        dj.make_env("atari:warlords")
    with pytest.raises(dj.InputError, match="ncnes or cem"):
        dj.make_algorithm("td3", dj.make_env("atari:freeway"))
    with pytest.raises(dj.InputError, match="frames, height, width"):
        dj.make_algorithm("cem", make_target_env(), convolutions=True, normalize_observations=False)
    for module in ("dbcem_jax.envs.adapters.atari", "ale_py.roms"):
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(dj.InputError, match=r"pip install '\.\[atari\]'"):
        dj.make_env("atari:freeway")
