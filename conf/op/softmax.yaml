# softmax along a dimension.
family: reduction
function: softmax
extras: [liger, flaggems]
