"""The project's Triton kernels. `orchestrator.kernels` has the public ones."""
