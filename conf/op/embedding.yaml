# Look-up of rows.
family: layer
kind: embedding
extras: [flaggems]
