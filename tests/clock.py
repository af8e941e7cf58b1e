"""Pauses that only the product's clock sees. They cost nothing, so they can dwarf any noise."""

import time


def jump(seconds, patch=setattr):
    """Puts `perf_counter` ahead. Time limits go by `monotonic`, which stays as it is."""
    clock = getattr(time.perf_counter, "__self__", None)
    if not isinstance(clock, _Ahead):
        clock = _Ahead(time.perf_counter_ns)
        patch(time, "perf_counter", clock.seconds)
        patch(time, "perf_counter_ns", clock.nanoseconds)
    clock.ahead_ns += round(seconds * 1e9)


class _Ahead:
    def __init__(self, real_ns):
        self.real_ns, self.ahead_ns = real_ns, 0

    def nanoseconds(self):
        return self.real_ns() + self.ahead_ns

    def seconds(self):
        return self.nanoseconds() / 1e9
