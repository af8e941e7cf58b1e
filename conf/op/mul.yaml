# a * b.
family: pointwise
function: mul
operands: binary
flops_per_element: 1
extras: [flaggems]
