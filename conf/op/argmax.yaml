# argmax along a dimension.
family: reduction
function: argmax
extras: [flaggems]
