# The same command on each of several nodes, which meet at launcher.rdzv_endpoint.
name: nodes
