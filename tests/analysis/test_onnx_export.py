import dataclasses

import numpy as np
import pytest
from probes import (
    UNIT_BOX,
    make_untrained_policy,
)

import dbcem_jax as dj
from dbcem_jax.cli.main import main
from dbcem_jax.networks.mlp import MLP
from dbcem_jax.storage.policy_file import write_policy
from dbcem_jax.testing import make_target_env


@pytest.mark.parametrize(
    ("shapes", "actions", "activation", "norm"),
    [
        (((5,),), dj.Box.between([-0.4, 0], [0.4, 2]), "relu", "rms"),
        (((2, 3), ()), dj.Box.between([[0, 1]], [[2, 3]]), "tanh", "layer"),
        (((5,),), dj.Discrete(3, start=-1), "leaky_relu", "none"),
    ],
)
def test_onnx_matches_loaded_policy(shapes, actions, activation, norm, tmp_path):
    env = dj.make_env("hopper")
    policy = make_untrained_policy(dj.Spaces(shapes, actions), MLP((32, 32), 4, activation, norm))
    write_policy(tmp_path, 7, policy, env)
    main(["export", str(tmp_path), "--output", str(tmp_path / "policy.onnx"), "--seed", "7"])
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "policy.onnx")
    random = np.random.default_rng(0)
    for batch in (1, 40):
        parts = tuple(np.float32(random.normal(100, 150, (batch, *shape))) for shape in shapes)
        feed = {port.name: part for port, part in zip(session.get_inputs(), parts, strict=True)}
        np.testing.assert_allclose(session.run(None, feed)[0], policy(parts), atol=1e-5, rtol=0)
        np.testing.assert_array_equal(dj.load_policy(tmp_path)(parts), policy(parts))


def test_onnx_keeps_keys_encodes_categories_and_omits_privileged_parts(tmp_path):
    example = {"cell": np.zeros(()), "privileged_state": np.zeros(4), "state": np.zeros(2)}
    spaces = dataclasses.replace(
        dj.Spaces.of(example, UNIT_BOX), one_hot_parts=((0, 3, 1),), privileged_parts=(1,)
    )
    policy = make_untrained_policy(spaces, MLP((8,), 1))
    write_policy(tmp_path, 0, policy, make_target_env())
    main(["export", str(tmp_path), "--output", str(tmp_path / "policy.onnx")])
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "policy.onnx")
    observations = {"cell": np.float32([1, 2, 3]), "state": np.full((3, 2), 80, np.float32)}
    (actions,) = session.run(None, observations)
    np.testing.assert_allclose(actions, dj.load_policy(tmp_path)(observations), atol=1e-6)
    assert len(set(actions.ravel())) == 3
