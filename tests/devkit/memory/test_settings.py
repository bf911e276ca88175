import numpy as np
import pytest

import devkit as dk
from devkit.memory.settings import Settings

CARD = 10 * 2**30


@pytest.mark.parametrize(
    "given, size",
    [
        ("80%", 8 * 2**30),
        ("12.5 %", CARD // 8),
        ("2 GiB", 2**31),
        ("1.5gib", 3 * 2**29),
        ("2G", 2**31),
        ("512mb", 512 * 10**6),
        (" 4096 ", 4096),
        ("7 B", 7),
        (4096, 4096),
        (np.int64(5), 5),
        ("1 TiB", CARD),
    ],
)
def test_a_limit(given, size):
    assert Settings.read(limit=given).in_bytes(CARD)[0] == size


@pytest.mark.parametrize("name", ["limit", "cache", "initial"])
@pytest.mark.parametrize("given", ["lots", "101%", "-1", "0.8", "2 X", "9" * 9999, -1, 0.8, True])
def test_a_bad_size_is_refused_by_name(name, given, monkeypatch):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        dk.memory.install(**{name: given})
    monkeypatch.setenv(variable := f"DEVKIT_MEMORY_{name.upper()}", str(given))
    with pytest.raises(ValueError, match=f"^{variable} must be"):
        dk.memory.install()


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"limit": 0}, "limit must be more than 0"),
        ({"guard": "maybe"}, "guard must be true or false"),
        ({"initial": "60%", "limit": "50%"}, "initial is .* more than the limit"),
        ({"initial": "1 GiB", "cache": 0}, "initial is .* more than the cache"),
    ],
)
def test_other_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        Settings.read(**settings).in_bytes(CARD)


def test_a_misspelt_variable(monkeypatch):
    monkeypatch.setenv("DEVKIT_MEMORY_LIMT", "1")
    with pytest.raises(ValueError, match="DEVKIT_MEMORY_LIMT is no setting"):
        Settings.read()


def test_an_argument_wins_over_the_environment(monkeypatch):
    for name, value in {"LIMIT": "10%", "CACHE": "1kib", "GUARD": "1", "TRACE": "on"}.items():
        monkeypatch.setenv(f"DEVKIT_MEMORY_{name}", value)
    settings = Settings.read(limit=2048, guard=False)
    assert settings.in_bytes(CARD) == (2048, 1024, 0) and settings.trace and not settings.guard
