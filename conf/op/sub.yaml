# a - b.
family: pointwise
function: sub
operands: binary
flops_per_element: 1
extras: [flaggems]
