# sigmoid of each element.
family: pointwise
function: sigmoid
flops_per_element: 3
extras: [flaggems]
