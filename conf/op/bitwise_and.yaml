# a & b, for integer and bool dtypes.
family: pointwise
function: bitwise_and
operands: binary
flops_per_element: 1
extras: [flaggems]
