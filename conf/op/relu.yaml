# Elementwise ReLU.
family: pointwise
function: relu
flops_per_element: 1
extras: [flaggems]
