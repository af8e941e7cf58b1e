# Elementwise rsqrt.
family: pointwise
function: rsqrt
values: positive
flops_per_element: 1
extras: [flaggems]
