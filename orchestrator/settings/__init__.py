"""How a setting is declared and parsed, and the settings that benchmarks share."""
