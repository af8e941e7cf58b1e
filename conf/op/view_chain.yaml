# A chain of views, to measure host overhead.
family: chain
link: view
