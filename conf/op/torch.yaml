# Any torch function, by name: op.function=special.erfc.
family: pointwise
extras: [flaggems]
