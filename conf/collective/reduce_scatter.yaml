# Every rank gets its part of the sum.
family: collective
kind: reduce_scatter
