# Elementwise abs.
family: pointwise
function: abs
flops_per_element: 1
extras: [flaggems]
