# Elementwise GELU.
family: pointwise
function: gelu
flops_per_element: 8
extras: [flaggems]
