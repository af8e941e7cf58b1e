# Context parallelism with ring attention. Weights are sharded.
name: cp
context: auto
