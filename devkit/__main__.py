"""The command line: `python -m devkit cache` and `python -m devkit doctor`."""

import argparse
import time

from .cache import store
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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m devkit")
    commands = parser.add_subparsers(dest="command", required=True)
    cache = commands.add_parser("cache", help="list or clear compiled kernels and tuning results")
    cache.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    commands.add_parser("doctor", help="report versions, device and plugin, and what to fix")
    options = parser.parse_args()
    if options.command == "doctor":
        parser.exit(_doctor())
    try:
        {"list": _list_cache, "clear": _clear_cache}[options.action]()
    except (OSError, ValueError) as error:
        parser.exit(1, f"devkit: {error}\n")


if __name__ == "__main__":
    main()
