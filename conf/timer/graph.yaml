# Replay of the call as a CUDA graph.
name: graph
