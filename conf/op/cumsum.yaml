# cumsum along a dimension.
family: reduction
function: cumsum
extras: [flaggems]
