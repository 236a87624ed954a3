"""Names what `gr.init()` changes in a process, so that its `disable` argument can turn each off.

The table under "What gr.init() changes" in docs/processes.md has a row for each name.
"""

from collections.abc import Iterable
from typing import Literal, get_args

Change = Literal[
    "watchdog",
    "sigterm",
    "gpu_sharing",
    "child_marker",
    "proxy_bypass",
    "uncompressed_store",
    # The rest matter only on CPU devices.
    "gloo_binding",
    "batch_scheduling",
    "collective_timeout",
    "no_source_locations",
    "no_unsafe_cache",
    "allocator",
]
Changes = frozenset[Change]
ALL_CHANGES: Changes = frozenset(get_args(Change))


def enabled_changes(disable: str | Iterable[str]) -> Changes:
    """The changes that remain to be made, given the `disable` argument of `gr.init()`."""
    is_several = isinstance(disable, Iterable) and not isinstance(disable, str)
    names = list(disable) if is_several else [disable]
    known = ("all", *get_args(Change))
    for name in names:
        if name not in known:
            raise ValueError(
                f"gr.init() cannot disable {name!r}. Pass one or more of: {', '.join(known)}."
            )
    return frozenset() if "all" in names else ALL_CHANGES.difference(names)
