# Elementwise cos.
family: pointwise
function: cos
flops_per_element: 1
extras: [flaggems]
