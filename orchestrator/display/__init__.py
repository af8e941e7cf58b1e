"""Numbers, text, tables and charts for people. Knows nothing about benchmarks."""
