# Embedding lookup.
family: layer
kind: embedding
extras: [flaggems]
