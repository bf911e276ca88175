from devkit.cache import store
from tests.processes import python

MISTAKES = {"DEVKIT_MEMORY_LIMIT": "lots", "DEVKIT_AUTO_TUNE": "0"}


def test_the_cache_is_listed_and_cleared(cache_folder):
    store.write("a", store.Entry({"kind": "kernel", "name": "add", "target": "sm_90a"}))
    store.write("b", store.Entry({"kind": "kernel", "name": "torn"}))
    (cache_folder / "b.devkit-entry").write_bytes(b"torn")
    (cache_folder / "notes.txt").write_text("mine")
    listing = python("-m", "devkit", "cache").stdout
    assert "sm_90a  add" in listing and "unreadable" in listing and "2 entries" in listing
    assert "removed 2 entries" in python("-m", "devkit", "cache", "clear").stdout
    assert [file.name for file in cache_folder.iterdir()] == ["notes.txt"]


def test_the_doctor():
    healthy = python("-m", "devkit", "doctor", CUDA_VISIBLE_DEVICES="", DEVKIT_DEVICE="cpu")
    assert healthy.returncode == 0, healthy.stdout
    for expected in ("numba-cuda", "nvidia-smi", "NUMBA_CUDA_MEMORY_MANAGER", "on the emulator"):
        assert expected in healthy.stdout
    broken = python("-m", "devkit", "doctor", DEVKIT_DEVICE="tpu", **MISTAKES)
    assert broken.returncode == 1 and "FAILED: DEVKIT_DEVICE must be" in broken.stdout
    assert "FAILED: DEVKIT_MEMORY_LIMIT must be" in broken.stdout
    assert "the nearest is DEVKIT_AUTOTUNE" in broken.stdout
