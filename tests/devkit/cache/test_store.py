import concurrent.futures
import errno
import hashlib
import os

import pytest

from devkit.cache import store
from devkit.cache.store import Entry

ENTRY = Entry({"kind": "kernel", "name": "add"}, b"\x7fELF\n\x00" * 100)
pytestmark = pytest.mark.usefixtures("cache_folder")


def test_an_entry_of_format_1_opens(cache_folder):
    body = b'{"kind": "kernel", "name": "add"}\n' + ENTRY.data
    checksum = hashlib.sha256(b"key" + body).hexdigest().encode()
    cache_folder.mkdir()
    (cache_folder / "key.devkit-entry").write_bytes(b"devkit cache 1\n" + checksum + b"\n" + body)
    (cache_folder / "key.devkit-entry").chmod(0o600)
    assert store.read("key") == ENTRY


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:-1] + b"x",
        lambda data: data.replace(b"add", b"sub"),
        lambda data: data.replace(b"cache 1", b"cache 2"),
    ],
)
def test_a_spoiled_entry_is_a_miss_and_is_replaced(cache_folder, spoil):
    store.write("key", ENTRY)
    (file,) = cache_folder.iterdir()
    file.write_bytes(spoil(file.read_bytes()))
    assert store.read("key") is None
    store.write("key", ENTRY)
    assert store.read("key") == ENTRY


def test_an_entry_under_another_key_is_a_miss(cache_folder):
    store.write("key", ENTRY)
    (cache_folder / "key.devkit-entry").rename(cache_folder / "other.devkit-entry")
    assert store.read("other") is None


def test_it_is_private(cache_folder, monkeypatch):
    store.write("key", ENTRY)
    (file,) = cache_folder.iterdir()
    assert (cache_folder.stat().st_mode & 0o777, file.stat().st_mode & 0o777) == (0o700, 0o600)
    file.chmod(0o620)
    assert store.read("key") is None
    file.chmod(0o600)
    monkeypatch.setattr(os, "getuid", lambda: file.stat().st_uid + 1)
    assert store.read("key") is None


def test_the_least_recently_used_go_first(cache_folder, monkeypatch):
    monkeypatch.setenv("DEVKIT_CACHE_SIZE", "2500")
    for age, key in enumerate("abc"):
        store.write(key, ENTRY)
        os.utime(cache_folder / f"{key}.devkit-entry", (age, age))
    store.read("a")
    store.write("d", ENTRY)
    store.write("huge", Entry(ENTRY.facts, bytes(3000)))
    assert sorted(key for key, _ in store.listing()) == ["a", "c", "d"]


@pytest.mark.parametrize("size", ["lots", "50%", "-1"])
def test_a_bad_cap(monkeypatch, size):
    monkeypatch.setenv("DEVKIT_CACHE_SIZE", size)
    with pytest.raises(ValueError, match="DEVKIT_CACHE_SIZE must be"):
        store.size_cap()


def test_what_a_killed_writer_left_is_swept(cache_folder):
    store.write("a", ENTRY)
    old, fresh = cache_folder / "old.devkit-partial", cache_folder / "fresh.devkit-partial"
    old.touch(), fresh.touch(), os.utime(old, (0, 0))
    store.write("b", ENTRY)
    assert not old.exists() and fresh.exists() and len(store.listing()) == 2


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_warns_once(cache_folder, monkeypatch, caplog, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "replace", refuse)
    store.write("a", ENTRY), store.write("b", ENTRY)
    assert len(caplog.records) == 1 and not list(cache_folder.iterdir())


def test_a_file_in_the_folders_place(cache_folder):
    cache_folder.touch()
    store.write("a", ENTRY)
    assert store.read("a") is None and not store.listing()


def churn(worker):
    """Whether every hit was whole."""
    hits = []
    for turn in range(100):
        key = str((worker + turn) % 5)
        store.write(key, Entry(ENTRY.facts, key.encode() * 1000))
        hits += [(key, entry.data) for key in "01234" if (entry := store.read(key))]
    return hits and all(data == key.encode() * 1000 for key, data in hits)


@pytest.mark.parametrize("kind", ["Thread", "Process"])
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_writers_readers_and_evictions_at_once(monkeypatch, kind):
    monkeypatch.setenv("DEVKIT_CACHE_SIZE", "4000")
    with getattr(concurrent.futures, f"{kind}PoolExecutor")(4) as pool:
        assert all(pool.map(churn, range(4)))
