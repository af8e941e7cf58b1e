# Elementwise exp.
family: pointwise
function: exp
flops_per_element: 1
extras: [flaggems]
