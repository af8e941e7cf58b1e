# Elementwise sin.
family: pointwise
function: sin
flops_per_element: 1
extras: [flaggems]
