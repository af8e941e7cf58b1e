# GroupNorm.
family: norm
kind: group_norm
extras: [liger, flaggems]
