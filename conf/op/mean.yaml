# mean along a dimension.
family: reduction
function: mean
extras: [flaggems]
