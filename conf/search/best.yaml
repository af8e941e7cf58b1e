# The best batch size, strategy, checkpointing and executor, through Optuna.
name: best
