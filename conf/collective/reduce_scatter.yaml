# Reduce-scatter: every rank gets one chunk of the sum.
family: collective
kind: reduce_scatter
