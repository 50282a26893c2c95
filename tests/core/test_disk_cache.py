import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from cuprnn.backends import disk_cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPRNN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_what_is_written_is_read(folder):
    assert disk_cache.read("entry") is None
    disk_cache.write("entry", b"old")
    disk_cache.write("entry", b"new")
    assert disk_cache.read("entry") == b"new"
    assert [path.name for path in folder.iterdir()] == ["entry"]


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: b * 2]
)
def test_a_damaged_entry_is_a_miss(folder, damage):
    disk_cache.write("entry", b"kernel")
    (folder / "entry").write_bytes(damage((folder / "entry").read_bytes()))
    assert disk_cache.read("entry") is None


def test_a_folder_that_cannot_be_made_is_skipped(folder):
    folder.write_text("in the way")
    disk_cache.write("entry", b"kernel")
    assert disk_cache.read("entry") is None
    assert folder.read_text() == "in the way"


def test_readers_see_whole_entries_while_others_write(folder):
    versions = [bytes([value]) * 100_000 for value in range(40)]

    def write_and_read(version):
        disk_cache.write("entry", version)
        return disk_cache.read("entry")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, versions)) <= set(versions)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have folders of their own")
def test_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("CUPRNN_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk_cache.folder() == tmp_path / "cuprnn"


def test_a_user_without_a_home_has_no_cache(tmp_path, monkeypatch):
    """As in a container that runs under a bare number."""
    pwd = pytest.importorskip("pwd")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    for name in ("CUPRNN_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    assert disk_cache.read("entry") is None
    disk_cache.write("entry", b"kernel")
    assert not list(tmp_path.iterdir())  # such as a folder named ~


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    """No shell expands one that comes from a .env file."""
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("CUPRNN_CACHE_DIR", "~/kernels")
    assert disk_cache.folder() == tmp_path / "kernels"
