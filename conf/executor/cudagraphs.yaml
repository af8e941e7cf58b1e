# The whole step as one CUDA graph. On top of another executor: executor.cudagraphs=true.
name: cudagraphs
