import re
from pathlib import Path

import pytest

import devkit as dk
from devkit import environment
from devkit.environment import VARIABLES, Amount
from tests.processes import ROOT

SWITCHES = [name for name, v in VARIABLES.items() if v.parse is environment.parse_switch]
SIZES = "DEVKIT_CACHE_SIZE", "DEVKIT_MEMORY_LIMIT", "DEVKIT_MEMORY_CACHE", "DEVKIT_MEMORY_INITIAL"


@pytest.fixture
def read(monkeypatch):
    def read(name, text):
        monkeypatch.setenv(name, text)
        return VARIABLES[name].read()

    return read


@pytest.mark.parametrize("name", SWITCHES)
def test_a_switch_takes_the_usual_words(read, name):
    assert all(read(name, word) is True for word in ("1", "true", "True", "ON", " yes\r"))
    assert all(read(name, word) is False for word in ("0", "FALSE", "off", "No"))


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize(
    "text, size",
    [
        ("2G", 2**31),
        ("512m", 2**29),
        ("64 K", 2**16),
        ("1T", 2**40),
        ("1.5Gi", 3 * 2**29),
        (".5g", 2**29),
        ("2 GiB", 2**31),
        ("2GB", 2 * 10**9),
        ("512mb", 512 * 10**6),
        ("1", 1),
    ],
)
def test_only_units_such_as_mb_count_in_thousands(read, name, text, size):
    assert read(name, text) in (size, Amount(size))


def test_a_cache_can_be_switched_off_and_a_limit_cannot(read):
    assert read("DEVKIT_CACHE_SIZE", "OFF") == 0 and read("DEVKIT_MEMORY_CACHE", "no") == Amount()
    with pytest.raises(ValueError, match="DEVKIT_MEMORY_LIMIT must be a whole number"):
        read("DEVKIT_MEMORY_LIMIT", "off")


@pytest.mark.parametrize("name", sorted(VARIABLES.keys() - {"DEVKIT_CACHE_DIR"}))
def test_a_bad_value_is_named_in_a_short_message(read, name):
    for text in ("maybe", "-1", "0.8", "2X", "2GG", "101%", "9" * 99_999):
        with pytest.raises(ValueError, match=f"^{name} must be .*, not '{text[:9]}") as raised:
            read(name, text)
        assert len(str(raised.value)) < 250


@pytest.mark.parametrize("name", VARIABLES)
def test_an_empty_variable_counts_as_unset(read, monkeypatch, name):
    assert read(name, "") == read(name, " ") == VARIABLES[name].default
    monkeypatch.delenv(name)
    assert VARIABLES[name].read() == VARIABLES[name].default


def test_a_folder_keeps_its_case(read):
    assert read("DEVKIT_CACHE_DIR", "~/My Cache") == Path.home() / "My Cache"


def test_the_device_takes_any_case(read):
    assert read("DEVKIT_DEVICE", "Cuda") == "cuda"
    assert read("DEVKIT_DEVICE", " CPU ") == "cpu" and not dk.uses_gpu()


def test_the_manual_lists_every_variable():
    page = (ROOT / "docs/settings.md").read_text()
    assert set(re.findall(r"^\| `(DEVKIT_\w+)`", page, re.MULTILINE)) == VARIABLES.keys()
