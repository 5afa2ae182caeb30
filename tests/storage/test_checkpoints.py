import errno
import os

import numpy as np
import pytest

import dbcem_jax as dj
from dbcem_jax.storage import checkpoints


def test_array_of_prime_length_is_saved_compactly(tmp_path):
    rows = np.random.default_rng(0).random((2, 400_000, 3), np.float32)[:, :399_989]
    checkpoints.save_checkpoint(tmp_path, 1, {"rows": rows})
    np.testing.assert_array_equal(checkpoints.load_newest(tmp_path).arrays["rows"], rows)
    stored = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert stored < 1.01 * rows.nbytes


def save(directory, number):
    checkpoints.save_checkpoint(directory, number, {"value": np.array([number])})
    checkpoints.delete_replaced(directory)


def test_checkpoint_round_trips_under_random_paths(tmp_path):
    random, characters = np.random.default_rng(0), list("ab [1]*?\\{}%#:;&$'\"é日~.-\n")
    names = ["new [1]", "a\\b", "..x", "gs:", "%41"]
    names += ["x" + "".join(random.choice(characters, 6)) for _ in range(10)]
    for name in names:
        (tmp_path / name).mkdir()
        save(tmp_path / name / "checkpoints", 7)
        assert checkpoints.load_newest(tmp_path / name / "checkpoints").arrays["value"] == 7
    assert sorted(os.listdir(tmp_path)) == sorted(names)


def test_failed_read_back_deletes_nothing(tmp_path, monkeypatch):
    for number in (1, 2, 3):
        save(tmp_path, number)
    assert checkpoints.list_checkpoints(tmp_path) == [3, 2]
    checksums = iter([np.uint32(0), np.uint32(1)])
    monkeypatch.setattr(checkpoints, "_compute_checksum", lambda _: np.array(next(checksums)))
    with pytest.raises(OSError, match="wrong checksum"):
        save(tmp_path, 4)
    assert checkpoints.list_checkpoints(tmp_path) == [3, 2]


def test_io_error_is_reported_as_itself(tmp_path):
    for number in (1, 2):
        save(tmp_path, number)
    # Permissions do not bind root, so the error here is a symbolic link to itself.
    (manifest,) = (tmp_path / "2").glob("manifest*")
    manifest.unlink()
    manifest.symlink_to(manifest)
    with pytest.raises(dj.InputError, match=f"manifest.*{os.strerror(errno.ELOOP)}"):
        checkpoints.load_newest(tmp_path)
    assert checkpoints.list_checkpoints(tmp_path) == [2, 1]


def test_corrupt_checkpoint_is_kept_until_replaced(tmp_path):
    for number in (1, 5):
        save(tmp_path, number)
    next((tmp_path / "5").glob("manifest*")).write_text("corrupt")
    assert checkpoints.load_newest(tmp_path).number == 1
    checkpoints.set_aside_newer(tmp_path, 1)
    save(tmp_path, 3)
    assert sorted(os.listdir(tmp_path)) == ["1", "3", "5.0.corrupt"]
    save(tmp_path, 5)
    assert sorted(os.listdir(tmp_path)) == ["3", "5"]
