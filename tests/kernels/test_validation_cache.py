import pytest
import torch

from htrkit_kernels import check_once, validation_cache

CPU = torch.device("cpu")


def test_cache_key_includes_check_name_device_versions_and_interpreter_mode(monkeypatch):
    assert check_once("graph", CPU, lambda: 1 / 0) == "ZeroDivisionError: division by zero"
    assert check_once("graph", CPU, lambda: None) == "ZeroDivisionError: division by zero"
    assert check_once("other", CPU, lambda: None) is None
    monkeypatch.setattr(validation_cache, "get_device_name", lambda device: "other GPU")
    assert check_once("graph", CPU, lambda: "failed on other GPU") == "failed on other GPU"
    monkeypatch.setattr(validation_cache.metadata, "version", lambda package: "99")
    assert check_once("graph", CPU, lambda: None) is None
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert check_once("graph", CPU, lambda: "failed in interpreter") == "failed in interpreter"


def test_cache_directory_follows_xdg_cache_home(tmp_path):
    assert validation_cache.get_cache_path("graph", CPU).parent == tmp_path / "htrkit" / "checks"


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("another job is using the GPU"),
        MemoryError(),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
    ids=repr,
)
def test_out_of_memory_error_is_not_cached(error, is_wrapped):
    def raise_out_of_memory():
        if is_wrapped:
            raise RuntimeError("graph capture failed") from error
        raise error

    assert check_once("graph", CPU, raise_out_of_memory)
    assert check_once("graph", CPU, lambda: None) is None


def test_corrupt_or_unwritable_cache_repeats_the_check(tmp_path, monkeypatch):
    check_once("graph", CPU, lambda: None)
    validation_cache.get_cache_path("graph", CPU).write_text("{")
    assert check_once("graph", CPU, lambda: "second result") == "second result"
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert check_once("graph", CPU, lambda: "third result") == "third result"
