# Elementwise sqrt.
family: pointwise
function: sqrt
values: positive
flops_per_element: 1
extras: [flaggems]
