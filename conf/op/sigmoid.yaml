# Elementwise sigmoid.
family: pointwise
function: sigmoid
flops_per_element: 3
extras: [flaggems]
