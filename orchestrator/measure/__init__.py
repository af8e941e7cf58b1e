"""Instruments that all kinds of benchmark share: clocks, memory, NVML, profiler, FLOPs."""
