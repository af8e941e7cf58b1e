# Several nodes without a scheduler: run the same command on each, with launcher.rdzv_endpoint.
name: nodes
