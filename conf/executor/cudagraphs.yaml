# The eager step captured as one CUDA graph. For other executors, set executor.cudagraphs=true.
name: cudagraphs
