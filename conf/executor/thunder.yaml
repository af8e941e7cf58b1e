# thunder.jit, with Thunder's own DDP and FSDP.
name: thunder
