# FSDP's mixed precision: float32 shards, gathered in bfloat16, and gradients reduced in float32.
name: bf16-fsdp
