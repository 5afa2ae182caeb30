import numpy as np
import pytest
from commands import STORED_RUNS, write_fake_run

import dbcem_jax as dj
from dbcem_jax.analysis.state_visitation import compute_principal_components
from dbcem_jax.cli.main import main
from dbcem_jax.storage.run_directory import RunDirectory


def test_principal_components_recover_plane():
    plane = np.random.default_rng(0).normal(size=(2, 500, 2))
    observations = np.dstack([1000 * plane[..., [0, 0, 0]], plane[..., 1:], np.ones((2, 500, 1))])
    found = compute_principal_components(observations).reshape(-1, 2)
    correlations = np.corrcoef(found.T, plane.reshape(-1, 2).T)[:2, 2:]
    np.testing.assert_allclose(np.abs(correlations), np.eye(2), atol=0.05)
    assert compute_principal_components(np.ones((2, 5, 1))).shape == (2, 5, 2)


def test_diagnose_draws_log_and_visited_states(tmp_path, monkeypatch):
    monkeypatch.setattr("dbcem_jax.analysis.state_visitation.MAX_STEPS", 50)
    run = RunDirectory(STORED_RUNS / "format-2")
    seed = run.read_config().run.seeds[0]
    evolution, weights, diversity, states = dj.diagnose_runs([run.path]).axes[:4]
    log = run.read_iterations(seed)
    assert evolution.lines[1].get_ydata()[-1] == np.mean(log["evolved"])
    assert list(weights.lines[0].get_ydata()) == log["weight_1"]
    assert list(diversity.lines[0].get_ydata()) == log["diversity"]
    assert [line.get_label() for line in states.lines] == ["result", "actor 1", "actor 2"]
    assert [len(line.get_xdata()) for line in states.lines] == [50] * 3

    other = write_fake_run(tmp_path / "td3", "td3", {0: [1]})
    main(["diagnose", other, "--views", "weights", "--output", str(tmp_path / "views.svg")])
    assert "weights: not logged" in (tmp_path / "views.svg").read_text()
    with pytest.raises(dj.InputError, match="no checkpoint"):
        dj.diagnose_runs([other])
