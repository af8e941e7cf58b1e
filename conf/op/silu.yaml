# Elementwise SiLU.
family: pointwise
function: silu
flops_per_element: 4
extras: [flaggems]
