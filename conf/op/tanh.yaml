# Elementwise tanh.
family: pointwise
function: tanh
flops_per_element: 1
extras: [flaggems]
