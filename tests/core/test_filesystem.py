import errno
import os
import shutil
import stat

import filelock
import pytest

from htrkit.core import locking
from htrkit.core.errors import UserError
from htrkit.core.filesystem import create_staging_directory, lock_directory


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def unsupported_flock(request, monkeypatch):
    def raise_unsupported(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", raise_unsupported)


def test_lock_without_flock_is_exclusive_and_names_its_file(tmp_path, monkeypatch, unsupported_flock):
    acquire = filelock.SoftFileLease.acquire
    monkeypatch.setattr(filelock.SoftFileLease, "acquire", lambda lease, timeout: acquire(lease, timeout=0))
    with lock_directory(tmp_path / "run"), pytest.raises(UserError, match=r"holds the lock .*\.htrkit-lease"):
        locking.acquire_directory_lock(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_lock_without_flock_expires_when_it_is_not_renewed(tmp_path, monkeypatch, unsupported_flock):
    monkeypatch.setattr(locking, "_LEASE_SECONDS", 0.6)
    monkeypatch.setattr(locking, "_HEARTBEATS_PER_LEASE", 1.1)
    with lock_directory(tmp_path / "live"):
        lease_path = shutil.copytree(tmp_path / "live", tmp_path / "abandoned") / ".htrkit-lease"
    assert lease_path.exists()
    with lock_directory(lease_path.parent):
        pass
    assert not lease_path.exists()


def test_cleanup_removes_read_only_files(tmp_path, monkeypatch):
    unlink = os.unlink

    def unlink_like_windows(path, *, dir_fd=None):
        if not os.stat(path, dir_fd=dir_fd).st_mode & stat.S_IWUSR:
            raise PermissionError(errno.EACCES, "read-only", path)
        unlink(path, dir_fd=dir_fd)

    monkeypatch.setattr(os, "unlink", unlink_like_windows)
    with create_staging_directory(tmp_path) as staging_directory:
        (staging_directory / "objects").mkdir()
        (staging_directory / "objects" / "pack").touch(0o444)
    assert not list(tmp_path.iterdir())
