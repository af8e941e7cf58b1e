# Context parallelism with ring attention and sharded weights.
name: cp
context: auto
