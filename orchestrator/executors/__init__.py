"""Executors change how a model runs, under any strategy. Each spec imports without torch."""
