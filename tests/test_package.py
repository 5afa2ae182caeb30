import subprocess
import sys


def test_import_has_no_side_effects():
    code = """
import sys, jax
before = dict(jax.config.values)
import dbcem_jax as dj
dj.make_env, dj.make_algorithm, dj.train, dj.load_policy, dj.search
assert {key: jax.config.values[key] for key in before} == before
assert not jax._src.xla_bridge.backends_are_initialized()
assert not {"matplotlib", "brax", "onnx", "ale_py", "imageio", "tensorboardX"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
