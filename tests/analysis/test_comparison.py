"""Comparing, plotting, exporting and filming."""

import json
import re

import numpy as np
import pytest
from commands import (
    write_fake_run,
)

from dbcem_jax.analysis.comparison import compare_runs
from dbcem_jax.analysis.statistics import compute_interquartile_mean
from dbcem_jax.cli.main import main
from dbcem_jax.storage.stored_config import Fingerprint


def test_compare_matches_worked_example(tmp_path, capsys):
    one = write_fake_run(tmp_path / "a", "td3", {0: [0, 1], 1: [0, 2], 2: [0, 4], 3: [0, 93]})
    other = write_fake_run(tmp_path / "b", "sac", {0: [0, 2], 1: [0, 3]})
    main(["compare", one, other, one, "--json"])
    result = json.loads(capsys.readouterr().out)
    assert [(cell["seeds"], cell["mean"]) for cell in result["tasks"]] == [(4, 25), (2, 2.5)]
    assert result["aggregates"][0]["iqm"] == 3
    assert result["improvements"] == [{"method": "td3", "over": "sac", "probability": 4.5 / 8}]
    assert result["notes"] == []
    main(["compare", one, other, "--markdown"])
    assert "| Hopper-v4 | td3 " in capsys.readouterr().out


def test_different_settings_are_not_pooled(tmp_path):
    long = write_fake_run(tmp_path / "a", "td3", {0: [1, 2, 3, 4]}, 400, discount=0.9)
    broken = write_fake_run(tmp_path / "b", "td3", {0: [5, 6], 1: []}, 400, discount=0.5)
    result = compare_runs([long, broken])
    cells = [(cell.method, cell.env_steps, cell.mean) for cell in result.tasks]
    assert cells == [("td3 (discount=0.5)", 200, 6), ("td3 (discount=0.9)", 200, 2)]
    for phrase in ("no evaluation yet", "unfinished", "read at 200 steps"):
        assert phrase in " ".join(result.notes)


def test_bootstrap_resamples_within_tasks():
    assert compute_interquartile_mean({"a": np.zeros(4), "b": np.ones(4)}) == (0.5, 0.5, 0.5)


def make_fingerprint(digest):
    return Fingerprint("step", digest, "3.14")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"engine": "mujoco"}, {"engine": "mjx"}),
        *[
            tuple({"env": None, "fingerprints": {part: make_fingerprint(d)}} for d in "ab")
            for part in ("env", "actor", "algo")
        ],
        ({"env": None, "fingerprints": None},) * 2,
        ({"custom_networks": True, "fingerprints": None},) * 2,
    ],
)
def test_different_experiments_are_not_pooled(one, other, tmp_path):
    runs = [
        write_fake_run(tmp_path / "a", "td3", {0: [0, 50]}, config=one),
        write_fake_run(tmp_path / "b", "td3", {1: [0, -5000]}, config=other),
    ]
    assert [score.mean for score in compare_runs(runs).tasks] == [50, -5000]


def test_own_setting_on_one_task_is_not_aggregated_with_the_default_on_another(tmp_path):
    one = write_fake_run(tmp_path / "a", "td3", {0: [0, 1]}, discount=0.5)
    other = write_fake_run(tmp_path / "b", "td3", {0: [0, 1]}, config={"env": "Ant-v4"})
    assert [score.method for score in compare_runs([one, other]).tasks] == [
        "td3 (discount=0.5)",
        "td3",
    ]


def test_no_score_before_first_evaluation_and_no_interval_for_one_seed(tmp_path):
    early = write_fake_run(tmp_path / "a", "td3", {0: [1]}, 5000, 5000)
    late = write_fake_run(tmp_path / "b", "sac", {0: [9]}, 51_200, 51_200)
    result = compare_runs([early, late])
    assert [score.mean for score in result.tasks] == [1, None]
    assert [(a.method, a.low, a.high) for a in result.aggregates] == [("td3", None, None)]


@pytest.mark.parametrize("order", [1, -1])
def test_longer_run_of_a_repeated_seed_wins(order, tmp_path):
    runs = [
        write_fake_run(tmp_path / "a", "td3", {0: [1]}),
        write_fake_run(tmp_path / "b", "td3", {0: [1, 2]}),
    ]
    result = compare_runs(runs[::order])
    assert [score.mean for score in result.tasks] == [2]
    assert result.notes[0].startswith(f"{runs[0]}: seed 0 repeats")


def test_markdown_escapes_names_and_keeps_significant_digits(tmp_path, capsys):
    names = {"task_name": "a|b <i>", "method_name": "*mine* _x_ y_z"}
    main(
        [
            "compare",
            write_fake_run(tmp_path / "a", "td3", {0: [0, 1.234e-4]}, run=names),
            "--markdown",
        ]
    )
    assert re.search(
        r"\| a\\\|b \\<i\\> +\| \\\*mine\\\* \\_x\\_ y_z .* 0\.000123 ", capsys.readouterr().out
    )
