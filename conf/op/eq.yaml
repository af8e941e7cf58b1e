# a == b.
family: pointwise
function: eq
operands: binary
flops_per_element: 1
extras: [flaggems]
