"""The winners of `Matmul.autotune`, kept in this process and in devkit's cache on disk."""

import hashlib

from ..cache import store
from ..runtime.calls import forget_plans
from ..runtime.device.target import Target
from ..tools.autotune import shape_class
from .kernels import CONFIGS_BY_NAME, Choice
from .operands import Operands
from .problem import Recipe

_NAME = "nvmath_api.Matmul"
_winners: dict[str, Choice] = {}


def key_of(target: Target, operands: Operands, recipe: Recipe) -> str:
    """Return what the products that share a winner have in common. A stale one costs only speed."""
    settings = recipe.settings._replace(memory_limit=None, allocator=None)
    shared = recipe._replace(settings=settings, is_inplace=False, result_format=None)
    facts = _NAME, target.name, shape_class(operands), shared
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def recall(key: str) -> Choice:
    """Return the winner, or the choice that leaves everything to devkit's rule."""
    entry = store.read(key) if key not in _winners and store.size_cap() else None
    if entry and (config := CONFIGS_BY_NAME.get(entry.facts["config"])):
        _winners[key] = Choice(config, entry.facts["split_k"])
    return _winners.get(key, Choice())


def remember(key: str, target: Target, winner: Choice) -> None:
    _winners[key] = winner
    facts = {"kind": "tuning", "name": _NAME, "target": target.name}
    store.write(
        key, store.Entry(facts | {"config": repr(winner.config), "split_k": winner.split_k})
    )
    forget_plans()
