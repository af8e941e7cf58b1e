# A chain of reshapes, to measure host overhead.
family: chain
link: reshape
