# Find the best batch size, strategy, checkpointing and executor, with Optuna.
name: best
