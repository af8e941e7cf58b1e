# Does everything start? Each strategy, the compiler and some operators, at tiny sizes.
settings:
  warmup: 1
  steps: 3
  batch_size: 2
  seq_len: 16
include:
  - {model: gpt2-tiny, strategy: single}
  - {model: gpt2-tiny, strategy: single, executor: compile, phase: inference}
  - {model: gpt2-tiny, strategy: ddp}
  - {model: gpt2-tiny, strategy: fsdp}
  - {model: gpt2-tiny, strategy: fsdp, checkpointing: full, grad_accum: 2}
  - {op: mm, shapes: [[64, 64, 64]], variants: [eager]}
  - {op: rms_norm, shapes: [[64, 64]], variants: [eager], phase: forward_backward}
  - {op: sdpa, shapes: [[1, 2, 32, 32]], variants: [eager]}
