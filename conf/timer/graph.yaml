# Time to replay the call as a CUDA graph.
name: graph
