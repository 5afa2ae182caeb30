"""Sweeps, the rules that stop a run, and warm starts. They share one compiled program."""

import dataclasses
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import get_cli_error, read_csv_rows, read_files
from probes import UNIT_BOX

import dbcem_jax as dj
from dbcem_jax.analysis.comparison import compare_runs
from dbcem_jax.config.grid import parse_grid
from dbcem_jax.registry import get_algorithm_spec
from dbcem_jax.storage.run_writer import RunWriter
from dbcem_jax.testing import make_small_algorithm
from dbcem_jax.training import overlapped_runner, sweep

pytestmark = pytest.mark.xdist_group("sweep")

OPTIONS = {"eval_every": 100, "eval_episodes": 2, "checkpoint_every": 200, "quiet": True}
STEPS, RATES = 600, [1e-9, 1e-2]


def step(state, action):
    """Pays the action, so the best return is 5."""
    return state + 1, state[None], action[0], False, {"is_success": action[0] > 0.5, "time": state}


ENV = dj.from_functions(lambda key: (jnp.float32(0), jnp.zeros(1)), step, UNIT_BOX, 5)


def make_algorithm(**settings):
    algo = make_small_algorithm("td3", ENV, learning_starts=40, exploration_steps=0)
    overrides = {k: v for k, v in algo.overrides.items() if not k.endswith("learning_rate")}
    return dataclasses.replace(algo, overrides=overrides | settings)


def assert_same_run(actual, expected):
    for table in ("evaluations", "iterations"):
        assert read_csv_rows(actual, table) == read_csv_rows(expected, table)
    for which in ("best", "last"):
        chex.assert_trees_all_equal(*(dj.load_policy(d, which=which) for d in (actual, expected)))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    grid, directory = {"actor_learning_rate": RATES}, tmp_path_factory.mktemp("sweep")
    return dj.sweep(make_algorithm(), grid, STEPS, directory=directory, **OPTIONS)


def test_points_are_ranked_with_their_metrics(reference):
    best, worst = reference.points
    assert [point.settings["actor_learning_rate"] for point in (best, worst)] == RATES[::-1]
    assert best.return_mean > 4.2 > 2.5 > worst.return_mean
    assert best.final[0].metrics == {"is_success": 1, "time": 4}
    assert read_csv_rows(best.directory, "iterations")[-1]["env/time"] == "4.0"
    comparison = compare_runs([reference.directory])
    assert [row.mean for row in comparison.tasks] == [best.return_mean, worst.return_mean]
    assert [row.mean for row in comparison.metrics if row.metric == "is_success"] == [1, 0]
    assert len(dj.plot_runs([reference.directory]).axes[0].lines) == 2
    with pytest.raises(dj.InputError, match="is a sweep"):
        dj.load_policy(reference.directory)


def test_kill_between_two_points_saves_resumes_exactly(reference, tmp_path, monkeypatch):
    save, calls = RunWriter.save, []

    def save_or_die(*arguments):
        calls.append(None)
        return 1 / 0 if len(calls) == 4 else save(*arguments)

    monkeypatch.setattr(RunWriter, "save", save_or_die)
    algo = make_algorithm()
    with pytest.raises(ZeroDivisionError):
        dj.sweep(algo, {"actor_learning_rate": RATES}, STEPS, directory=tmp_path, **OPTIONS)
    result = dj.resume_sweep(tmp_path, algo=algo, quiet=True)
    for actual, expected in zip(result.points, reference.points, strict=True):
        assert_same_run(actual.directory, expected.directory)
    monkeypatch.setattr(overlapped_runner.OverlappedRunner, "__init__", None)
    assert dj.resume_sweep(tmp_path, algo=algo, quiet=True) == result


def test_each_row_stops_on_its_own_and_can_continue(reference, tmp_path):
    algo, grid = make_algorithm(), {"actor_learning_rate": RATES}
    best, worst = dj.sweep(algo, grid, STEPS, directory=tmp_path, target_return=4, **OPTIONS).points
    rows = read_csv_rows(reference.points[0].directory, "evaluations")
    expected = next(int(row["env_steps"]) for row in rows if float(row["return_mean"]) >= 4)
    assert best.final[0].env_steps == expected < worst.final[0].env_steps == STEPS
    assert [row.env_steps for row in compare_runs([tmp_path]).tasks] == [STEPS, STEPS]
    dj.resume(best.directory, algo=algo, target_return=99, quiet=True)
    # Alone, it runs on one device, which rounds differently.
    runs = best.directory, reference.points[0].directory
    chex.assert_trees_all_close(*(dj.load_policy(run).params for run in runs), atol=1e-3)


def test_diverging_point_stops_alone(tmp_path):
    grid = {"critic_learning_rate": [1e30, 1e-3]}
    good, bad = dj.sweep(make_algorithm(), grid, STEPS, directory=tmp_path, **OPTIONS).points
    assert (good.final[0].env_steps, bad.return_mean) == (STEPS, None)
    assert "diverged" in bad.failure
    comparison = compare_runs([tmp_path])
    assert [row.env_steps for row in comparison.tasks] == [STEPS]
    assert "diverged" in comparison.notes[0]


def test_warm_start_scores_at_once_and_max_seconds_stops_it(reference, tmp_path):
    source = shutil.copytree(reference.points[0].directory, tmp_path / "source")
    files, algo = read_files(source), make_algorithm(actor_learning_rate=1e-9)
    run = dj.train(algo, STEPS, [5], tmp_path / "a", init_from=source, max_seconds=1e-3, **OPTIONS)
    assert run.final[5].env_steps == 100
    assert run.final[5].return_mean > 4.2
    assert read_files(source) == files
    for settings in ({"actor_activation": "tanh"}, {"critic_layers": (8,)}):
        with pytest.raises(dj.InputError, match=f"cannot start from .*{next(iter(settings))}"):
            dj.train(make_algorithm(**settings), directory=tmp_path / "b", init_from=source)
    assert not (tmp_path / "b").exists()


def test_saved_policy_loads_and_scores(reference, tmp_path):
    run = reference.points[0].directory
    policy = dj.load_policy(run)
    dj.save_policy(policy, tmp_path / "new")
    score = dj.evaluate(dj.load_policy(tmp_path / "new"), ENV, episodes=3)
    expected = sum(float(policy(np.float32([time]))[0]) for time in (0, 0, 1, 2, 3))
    assert (score.return_mean, score.metrics["time"]) == (pytest.approx(expected), 4)
    for directory in (run, run / "policy", run / "policy" / "last", reference.directory):
        with pytest.raises(dj.InputError, match="belongs to a run"):
            dj.save_policy(policy, directory)
    with pytest.raises(dj.InputError, match="batch of policies"):
        dj.save_policy(jax.tree.map(lambda leaf: jnp.stack([leaf] * 2), policy), tmp_path / "b")
    with pytest.raises(dj.InputError, match="episodes must be at least 1"):
        dj.evaluate(policy, ENV, episodes=0)


def test_only_static_settings_need_another_program(tmp_path, monkeypatch):
    programs = []
    monkeypatch.setattr(sweep, "run_jobs", lambda jobs, *_: programs.append(jobs))
    arguments = ["discount=0.9, 0.99", "actor-layers=8 8,4", "tau=0.1,0.2"]
    grid = parse_grid(arguments, get_algorithm_spec("td3").settings)
    dj.sweep(dj.make_algorithm("td3", ENV), grid, 100, directory=tmp_path, quiet=True)
    layers = [[job.algo.config.actor.layers for job in jobs] for jobs in programs]
    assert layers == [[(8, 8)] * 4, [(4,)] * 4]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "needs a grid"),
        ("--grid discount", "must be like"),
        ("--grid discont=0.9", "Did you mean discount"),
        ("--grid discount=0.9,1.5", "at most 1"),
        ("--grid discount=0.9,.90", "each value once"),
        ("--grid tau=0.1 --grid tau=0.2", "twice"),
        ("--grid tau=0.1 --tau 0.2", "also has a value"),
        ("--grid seeds=1,2", "not seeds"),
        ("--grid actors=2,11", "must not exceed"),
        ("--grid tau=0.1 --max-seconds 0", "above 0"),
    ],
)
def test_bad_grid_is_rejected(flags, message, working_directory, capsys):
    assert message in get_cli_error(capsys, f"sweep --env hopper {flags}")
    assert not list(working_directory.iterdir())
