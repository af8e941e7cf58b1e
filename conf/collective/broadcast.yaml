# The first rank sends its buffer to all.
family: collective
kind: broadcast
