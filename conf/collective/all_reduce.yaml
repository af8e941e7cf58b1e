# All-reduce: every rank gets the sum of all buffers.
family: collective
kind: all_reduce
