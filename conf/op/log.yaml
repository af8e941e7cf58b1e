# Elementwise log.
family: pointwise
function: log
values: positive
flops_per_element: 1
extras: [flaggems]
