# The operators of a Llama 3 8B step at 8192 tokens, forward and backward. Needs a GPU.
settings:
  device: cuda
  phase: forward_backward
include:
  - {op: embedding, shapes: [[8192, 128256, 4096]]}
  - {op: rms_norm, shapes: [[8192, 4096]]}
  # The projections: QKV, attention output, gate and up, down.
  - op: mm
    op.second: column_major
    shapes: [[8192, 6144, 4096], [8192, 4096, 4096], [8192, 28672, 4096], [8192, 4096, 14336]]
    skip_variants: [flaggems]
  - {op: rope, op.kv_heads: 8, shapes: [[1, 32, 8192, 128]]}
  - {op: sdpa, op.kv_heads: 8, shapes: [[1, 32, 8192, 8192, 128]], variants: [eager, flash, cudnn]}
  - {op: swiglu, shapes: [[8192, 14336]]}
  - {op: linear_cross_entropy, shapes: [[8192, 4096, 128256]]}
