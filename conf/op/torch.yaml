# Any function of torch by name: op.function=special.erfc.
family: pointwise
extras: [flaggems]
