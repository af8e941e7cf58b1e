# BatchNorm in training mode.
family: norm
kind: batch_norm
extras: [flaggems]
