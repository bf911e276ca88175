"""The command line: `python -m devkit` with `cache`, `doctor` or `inspect`."""

import argparse
import time
from pathlib import Path

from .cache import store
from .mx.checkpoints.mapping import describe_weights
from .tools import doctor, tables


def _list_cache() -> None:
    listing = store.listing()
    rows = [("last used", "KiB", "kind", "target", "name")]
    for key, status in listing:
        entry = store.read(key, is_use=False)
        facts = entry.facts if entry else {"kind": "unreadable", "name": key[:12]}
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(status.st_mtime))
        size = f"{status.st_size / 1024:.1f}"
        rows.append((used, size, facts["kind"], facts.get("target", ""), facts["name"]))
    if listing:
        print(tables.as_text(rows))
    held, cap = sum(status.st_size for _, status in listing) / 2**20, store.size_cap() / 2**20
    print(f"{store.directory()}: {len(listing)} entries, {held:.1f} of {cap:.0f} MiB")


def _clear_cache() -> None:
    count = len(store.listing())
    store.clear()
    print(f"{store.directory()}: removed {count} entries")


def _doctor() -> bool:
    """Print the doctor's report, and return whether a check failed."""
    checks, rows = list(doctor.checks()), []
    for check in checks:
        rows.append((check.subject, "FAILED: " * check.has_failed + check.state))
        rows += [("", f"-> {check.fix}")] if check.fix else []
    print(tables.as_text(rows))
    return any(check.has_failed for check in checks)


def _inspect(path: Path) -> None:
    weights, rows = describe_weights(path.expanduser()), [("name", "shape", "format", "bytes")]
    for name, (shape, format, size, *_) in weights.items():
        shown = name if name.isprintable() else ascii(name)
        rows.append((shown, " x ".join(map(str, shape)) or "scalar", format, f"{size:,}"))
    print(tables.as_text(rows))
    print(f"{len(weights)} tensors, {sum(w.nbytes for w in weights.values()) / 2**20:,.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m devkit")
    commands = parser.add_subparsers(dest="command", required=True)
    cache = commands.add_parser("cache", help="list or clear compiled kernels and tuning results")
    cache.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    commands.add_parser("doctor", help="report versions, device and plugin, and what to fix")
    inspect = commands.add_parser("inspect", help="list the tensors of a checkpoint")
    inspect.add_argument("path", type=Path, help="a folder, an index or a safetensors file")
    options = parser.parse_args()
    if options.command == "doctor":
        parser.exit(_doctor())
    try:
        if options.command == "inspect":
            _inspect(options.path)
        else:
            {"list": _list_cache, "clear": _clear_cache}[options.action]()
    except (OSError, ValueError) as error:
        parser.exit(1, f"devkit: {error}\n")


if __name__ == "__main__":
    main()
