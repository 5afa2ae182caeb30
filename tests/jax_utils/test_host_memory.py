import pytest

from dbcem_jax.jax_utils.host_memory import get_host_memory_limit


@pytest.mark.parametrize(
    ("line", "capped"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/memory.limit_in_bytes")],
)
def test_limit_of_enclosing_cgroup_applies(line, capped, tmp_path):
    files = {"proc/self/cgroup": line, "sys/fs/cgroup/job/step/memory.max": "max\n"}
    for name, text in (files | {f"sys/fs/cgroup/{capped}": "123456\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert get_host_memory_limit(tmp_path) == 123456
