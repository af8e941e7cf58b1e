"""Executors: hooks that change how a model runs, whatever the strategy."""
