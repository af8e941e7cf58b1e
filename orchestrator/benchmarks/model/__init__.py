"""Steps of a model under a parallel strategy and an executor."""
