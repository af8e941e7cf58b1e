"""One folder for each kind of benchmark. `base` has their protocol, and `registry` lists them."""
