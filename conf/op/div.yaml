# a / b.
family: pointwise
function: div
operands: binary
values: positive
flops_per_element: 1
extras: [flaggems]
