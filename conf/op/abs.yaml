# abs of each element.
family: pointwise
function: abs
flops_per_element: 1
extras: [flaggems]
