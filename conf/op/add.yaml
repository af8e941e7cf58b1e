# a + b.
family: pointwise
function: add
operands: binary
flops_per_element: 1
extras: [flaggems]
