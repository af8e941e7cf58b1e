# Elementwise negation.
family: pointwise
function: neg
flops_per_element: 1
extras: [flaggems]
