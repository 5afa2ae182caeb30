"""A run in each released format. Every later version must open these whole."""

import json
import shutil

import jax
import numpy as np
import pytest
from commands import STORED_RUNS, read_csv_rows

import dbcem_jax as dj
from dbcem_jax.cli.main import main
from dbcem_jax.jax_utils.tree import tree_index
from dbcem_jax.networks.normalization import RunningStatistics
from dbcem_jax.storage import checkpoints
from dbcem_jax.storage.migrations import migrate_variance
from dbcem_jax.storage.run_directory import RunDirectory
from dbcem_jax.storage.run_writer import load_snapshot
from dbcem_jax.training.restore import restore_algorithm, restore_states


@pytest.mark.parametrize(
    ("version", "action", "score"),
    [
        (1, [-0.23653103, -0.45519534, -0.58238965], 2.1249890327453613),
        (2, [-0.2443382, -0.3338106, -0.6014819], 2.6215415000915527),
    ],
)
def test_stored_run_acts_identically_and_resumes(version, action, score, tmp_path):
    run = shutil.copytree(STORED_RUNS / f"format-{version}", tmp_path / "run")
    np.testing.assert_allclose(dj.load_policy(run)(np.linspace(1.25, -0.1, 11)), action, atol=1e-5)
    (stored,) = RunDirectory(run).read_evaluations()
    assert stored.return_mean == score
    dj.resume(run, stored.env_steps + 1, quiet=True)
    kept, added = RunDirectory(run).read_evaluations()
    assert kept == stored
    assert 0 < added.env_steps - stored.env_steps <= 40


STORED_NAMES = sorted(path.name for path in STORED_RUNS.iterdir())


def restore_run(run):
    algo, config = restore_algorithm(run.read_config(), None, None, accept_code_change=False)
    return algo, restore_states(load_snapshot(run, config), algo, config, run)


@pytest.mark.parametrize("name", STORED_NAMES)
def test_migration_keeps_every_array_and_the_policy(name):
    run = RunDirectory(STORED_RUNS / name)
    arrays, (algo, state) = checkpoints.load_newest(run.checkpoints).arrays, restore_run(run)
    assert not algo.uses_segments
    restored = {leaf.tobytes() for leaf in jax.tree.leaves(state)}
    missing = {key for key, array in arrays.items() if array.tobytes() not in restored}
    converted = {"rates.diversity", "rates.discount", "new_steps"}
    assert missing <= converted | {"seconds", "evaluations.csv", "iterations.csv", "replay.rows"}
    if "replay.rows" in arrays:
        np.testing.assert_array_equal(state.replay.trim().rows, arrays["replay.rows"])
    observation = np.linspace(1.25, -0.1, 11)
    expected = dj.load_policy(run.path)(observation)
    np.testing.assert_allclose(algo.act(tree_index(state, 0), observation), expected, atol=1e-6)
    assert jax.eval_shape(algo.step, algo.state_shapes)[0] == algo.state_shapes


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("format-1-ncnes", {"diversity_weight": 2.0, "fisher": "expected"}),
        ("format-2-ncnes", {"diversity_weight": 1e-4, "fisher": "sampled", "initial_spread": 1}),
        ("format-2-td3", {"huber_width": 0.5, "dynamics_hidden_size": 4, "adam_b2": 0.99}),
        ("format-1", {"huber_width": None, "keep_optimizer_state": False, "adam_b2": 0.999}),
    ],
)
def test_migration_converts_settings(name, expected):
    assert RunDirectory(STORED_RUNS / name).read_config().settings.items() >= expected.items()


def test_resume_renames_columns_and_export_matches(tmp_path):
    run = shutil.copytree(STORED_RUNS / "format-2-cem", tmp_path / "run")
    before = read_csv_rows(run, "iterations")
    main(["export", str(run), "--output", str(tmp_path / "policy.onnx")])
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "policy.onnx")
    observations = np.float32([np.linspace(1.25, -0.1, 11)])
    (actions,) = session.run(None, {"observation": observations})
    np.testing.assert_allclose(actions, dj.load_policy(run)(observations), atol=1e-5)
    dj.resume(run, 400, quiet=True)
    after = read_csv_rows(run, "iterations")
    assert len(after) > len(before)
    assert [row["search_std"] for row in after[: len(before)]] == [r["deviation"] for r in before]
    assert all(value != "" for row in after for value in row.values())


@pytest.mark.parametrize(("name", "value"), [("actor_activation", "tanh"), ("discount", 0.5)])
def test_edited_config_of_earlier_format_is_rejected(name, value, tmp_path):
    run = shutil.copytree(STORED_RUNS / "format-2", tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    config["settings"][name] = value
    (run / "config.json").write_text(json.dumps(config))
    with pytest.raises(dj.InputError, match=f"{name.removeprefix('actor_')} is {value!r}"):
        dj.resume(run)


def test_resume_keeps_stored_settings_over_preset(tmp_path):
    run = shutil.copytree(STORED_RUNS / "format-1", tmp_path / "run")
    algo = dj.make_algorithm("dbcem-td3", dj.make_env("hopper", time_limit=20), batch_size=8)
    assert dj.resume(run, 301, algo=algo, quiet=True).final[0].env_steps > 300
    settings = RunDirectory(run).read_config().settings
    assert (settings["whiten"], settings["critic_learning_rate"]) == (False, 5e-4)


def test_migrated_variance_keeps_the_divisor():
    std = np.float32([1e-12, 1e-8, 9e-7, 2e-6, 1])
    statistics = RunningStatistics(1, np.zeros(5, np.float32), migrate_variance(std**2))
    np.testing.assert_allclose(statistics.std, std + 1e-8, rtol=1e-5)
