"""`autotune`, which finds the fastest of a launcher's configurations once."""

import contextlib
import functools
import inspect
import itertools
import math
import operator
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from ..cache import store
from ..cache.identity import Identity
from ..cache.origins import Uncacheable, environment
from ..emulator.errors import EmulatorError
from ..environment import AUTOTUNE
from ..runtime import arrays
from ..runtime.arrays.array import Scalar, common_device
from ..runtime.arrays.trees import arrays_in
from ..runtime.device import driver
from ..runtime.device.target import Target, target_of, uses_gpu
from .benchmark import benchmark
from .snapshot import Snapshot

Config = dict[str, Any]
Case = tuple[Target, Hashable]
Result = TypeVar("Result")
Arguments = tuple[object, ...]
Keywords = Mapping[str, Any]
_MOST_CONFIGS = 4096
_QUIET_SECONDS = 2.0
_one_search_at_a_time = threading.RLock()  # Two would spoil each other's times.


def _size_class(size: int) -> int:
    return max(size - 1, 0).bit_length()


def shape_class(value: object) -> Hashable:
    """Return a key for the values that one configuration serves. Sizes round to a power of 2."""
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, (tuple, list)):
        return tuple(map(shape_class, value))
    if array := arrays.describe(value):
        is_dense = tuple(stride == array.dtype.itemsize for stride in array.strides)
        return array.dtype, tuple(map(_size_class, array.shape)), is_dense
    if isinstance(value, Scalar):  # A plan's stand-in for a float must get that float's key.
        return value.kind.__name__, ()
    if hasattr(value, "__index__"):
        return _size_class(abs(operator.index(value)))
    return getattr(value, "_steps", type(value).__name__), tuple(map(shape_class, arrays_in(value)))


def _shown(config: Config) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in config.items())


class Tuned(Generic[Result]):
    """A launcher with its configurations, as `autotune` returns it. Call it without them."""

    def __init__(
        self,
        launcher: Callable[..., Result],
        configs: list[Config],
        key: Callable[..., Hashable] | None,
        restore: Sequence[str] | None,
        search: bool,
    ) -> None:
        functools.update_wrapper(self, launcher)
        self._launcher, self._configs, self._key = launcher, configs, key
        self._name = getattr(launcher, "__name__", "the launcher")
        self._restored, self._searches = restore, search
        self._signature = inspect.signature(launcher)
        self._chosen: dict[tuple[Case, bool], Config | None] = {}
        for config in configs:
            try:
                self._signature.bind_partial(**config)
            except TypeError as error:
                raise TypeError(f"{self._name} cannot take {_shown(config)}: {error}") from None
        if unknown := [name for name in restore or () if name not in self._signature.parameters]:
            raise ValueError(f"restore names {unknown[0]!r}, which {self._name} does not take")

    def __call__(self, *args: object, **keywords: object) -> Result:
        return self._launcher(*args, **keywords, **self.config(*args, **keywords))

    def config(self, *args: object, **keywords: object) -> Config:
        """Return the configuration for a call with these arguments, searching for it if need be."""
        case, may_tune = self._case(args, keywords), AUTOTUNE.read()
        if config := self._chosen.get((case, may_tune)):
            return dict(config)
        with _one_search_at_a_time:
            config = self._found(case) if may_tune else self._chosen.get((case, False))
            if config is None:
                if driver.is_capturing(self._stream(args, keywords)):
                    return dict(self._configs[0])
                if self._searches:
                    config = self._search(case, args, keywords, is_timed=may_tune)
            self._chosen[case, may_tune] = config = config or self._configs[0]
        return dict(config)

    def tune(self, *args: object, **keywords: object) -> Config:
        """Search now, whatever is stored. The arguments end as they began."""
        case, may_tune = self._case(args, keywords), AUTOTUNE.read()
        with _one_search_at_a_time:
            config = self._chosen[case, may_tune] = self._search(case, args, keywords, may_tune)
        return dict(config)

    def _case(self, args: Arguments, keywords: Keywords) -> Case:
        target = target_of(common_device(arrays_in((args, keywords))))
        if self._key:
            return target, self._key(*args, **keywords)
        return target, shape_class((args, sorted(keywords.items())))

    def _stream(self, args: Arguments, keywords: Keywords) -> int:
        if not uses_gpu():
            return 0
        if keywords.get("stream") is not None:
            return driver.stream_handle(keywords["stream"])
        return next((a.stream for a in arrays_in((args, keywords)) if a.stream), 0)

    @functools.cached_property
    def _code(self) -> str:
        """A digest of the launcher. A stale result costs only speed, so it need not be exact."""
        return Identity(self._launcher, self._configs, is_exact=False).digest

    def _entry_key(self, case: Case) -> str | None:
        with contextlib.suppress(Uncacheable):
            if store.size_cap():
                subject = environment(), self._code, case[0].name, case[1]
                return Identity(subject, is_exact=False).digest
        return None

    def _found(self, case: Case) -> Config | None:
        """Return the result of an earlier search, in this process or in another."""
        if (case, True) not in self._chosen:
            entry = (key := self._entry_key(case)) and store.read(key)
            self._chosen[case, True] = self._configs[entry.facts["place"]] if entry else None
        return self._chosen[case, True]

    def _search(self, case: Case, args: Arguments, keywords: Keywords, is_timed: bool) -> Config:
        """Return the fastest configuration, or, if not `is_timed`, the first that launches."""
        key, stream = self._entry_key(case), self._stream(args, keywords)
        given = self._signature.bind(*args, **keywords, **self._configs[0]).arguments
        kept = [v for name, v in given.items() if self._restored is None or name in self._restored]
        on_gpu = not case[0].is_emulated
        with driver.on_device(case[0].device) if on_gpu else contextlib.nullcontext():
            snapshot = Snapshot([a for a in arrays_in(kept) if a.writable and a.size], stream)
            try:
                times = self._times(
                    functools.partial(self._launcher, *args, **keywords), snapshot, stream, is_timed
                )
            finally:
                snapshot.restore()
                if on_gpu:
                    driver.synchronize(stream)
        place = min(times, key=times.__getitem__)
        if key and is_timed:
            facts = {"kind": "tuning", "name": self._name, "target": case[0].name}
            store.write(key, store.Entry(facts | {"place": place}))
        return self._configs[place]

    def _times(
        self, launch: Callable[..., object], snapshot: Snapshot, stream: int, is_timed: bool
    ) -> dict[int, float]:
        times, failures, start = {}, [], time.monotonic()
        repeats = 10 if is_timed and uses_gpu() else 1
        for place, config in enumerate(self._configs):
            trial = functools.partial(launch, **config)
            try:
                timing = benchmark(
                    trial, repeats=repeats, warmup=1, setup=snapshot.restore, stream=stream
                )
            except EmulatorError:
                raise
            except Exception as error:
                if uses_gpu():
                    driver.synchronize(stream)  # raises if the kernel ran and faulted
                failures.append((config, error))
                outcome = "skipped"
            else:
                times[place], outcome = timing.median, str(timing)
                if not is_timed:
                    break
            if is_timed and time.monotonic() - start > _QUIET_SECONDS:
                progress = f"{place + 1} of {len(self._configs)}"
                print(
                    f"devkit: tuning {self._name}, {progress}: {_shown(config)}: {outcome}",
                    file=sys.stderr,
                )
        if not times:
            reasons = "".join(f"\n  {_shown(c)}: {str(e).strip():.200}" for c, e in failures[:8])
            raise RuntimeError(
                f"no configuration of {self._name} can launch:{reasons}"
            ) from failures[0][1]
        return times


def autotune(
    configs: Iterable[Mapping[str, object]] | Mapping[str, Sequence[object]],
    *,
    key: Callable[..., Hashable] | None = None,
    restore: Sequence[str] | None = None,
    search: bool = True,
) -> Callable[[Callable[..., Result]], Tuned[Result]]:
    """Decorate a host function that launches kernels, and takes a configuration as keywords.

    The first call for a device and a class of shapes times every configuration.

    Args:
        configs: Dictionaries of keywords, the safest first, or one dictionary of lists of choices.
        key: A function of the call's arguments that replaces the class of shapes.
        restore: The parameters whose arrays are restored between trials. By default all are.
        search: If false, only `.tune(*args)` searches, and calls take the first configuration until
            then.

    Returns:
        A decorator that gives a `Tuned`.

    Raises:
        ValueError: There is no configuration, or there are too many.
        TypeError: The function is a kernel, or does not take a configuration's keywords.

    Example:
        @dk.autotune({"threads": [128, 256]})
        def run(x, *, threads):
            dk.launch(kernel, len(x) // threads, threads, x)
    """
    if isinstance(configs, Mapping):
        choices = configs
        if not all(isinstance(c, (list, tuple, range)) for c in choices.values()):
            raise TypeError("configs must give a list of choices for each keyword")
        if math.prod(map(len, choices.values())) > _MOST_CONFIGS:
            raise ValueError(f"configs makes more than {_MOST_CONFIGS} configurations")
        configs = [dict(zip(choices, c, strict=True)) for c in itertools.product(*choices.values())]
    listed = (
        list(itertools.islice(configs, _MOST_CONFIGS + 1)) if isinstance(configs, Iterable) else []
    )
    if not 0 < len(listed) <= _MOST_CONFIGS or not all(
        isinstance(c, Mapping) and c for c in listed
    ):
        raise ValueError(f"configs must hold 1 to {_MOST_CONFIGS} dictionaries of keywords")

    def decorate(launcher: Callable[..., Result]) -> Tuned[Result]:
        if hasattr(launcher, "py_func") or not callable(launcher):
            raise TypeError("autotune decorates a host function that launches the kernel")
        names = [restore] if isinstance(restore, str) else restore
        return Tuned(launcher, list(map(dict, listed)), key, names, search)

    return decorate
