# sum along a dimension.
family: reduction
function: sum
extras: [flaggems]
