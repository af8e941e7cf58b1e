# A chain of small additions, to measure host overhead.
family: chain
link: add
