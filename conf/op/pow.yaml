# a to the power b.
family: pointwise
function: pow
operands: binary
values: positive
flops_per_element: 1
extras: [flaggems]
