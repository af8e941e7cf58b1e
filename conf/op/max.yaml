# max along a dimension.
family: reduction
function: max
extras: [flaggems]
