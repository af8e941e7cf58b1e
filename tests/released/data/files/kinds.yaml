# A small case of each kind.
settings: {device: cpu, warmup: 1, steps: 3}
include:
  - &tiny {model: gpt2-tiny, model.layers: 1, model.width: 32, model.vocab_size: 256, seq_len: 16,
           strategy: ddp, world_size: 2, breakdown: true}
  - {<<: *tiny, strategy: fsdp, world_size: 16, emulate: true, breakdown: false,
     network.intra_gb_per_s: 10, network.inter_gb_per_s: 5}
  - {<<: *tiny, precision: tf32}
  - {op: adamw, shapes: [[8, 16], [32, 16]], variants: [single, foreach, liger]}
  - {op: file, op.path: "own.py:operator", shapes: [[64]], skip_variants: [wrong]}
  - {collective: all_reduce, world_size: 2, sizes: [1KiB, 64KiB]}
