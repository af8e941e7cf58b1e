device: cpu
seed: 0
timeout_s: null
compile_timeout_s: 3600.0
peak_tflops: null
env: null
replicates: 1
dry_run: false
out: null
model:
  family: gpt2
  name: gpt2-tiny
  layers: 1
  width: 32
  heads: 2
  vocab_size: 256
  max_seq_len: 1024
  dropout: 0.0
  part: whole
  bias: true
strategy:
  name: single
executor:
  name: eager
  tune_matmuls: false
precision:
  name: fp32
network:
  name: custom
  results: null
  ranks_per_node: null
  intra_gb_per_s: null
  intra_latency_us: null
  inter_gb_per_s: null
  inter_latency_us: null
world_size: 1
oversubscribe: true
batch_size: 2
global_batch_size: null
grad_accum: 1
seq_len: 16
phase: train
checkpointing: full
optimizer: adamw
optimizer_impl: fused
lr: 0.0001
grad_clip: null
warmup: 1
steps: 3
check: true
breakdown: false
profile: false
graphs: false
graph_executors: null
graph_inputs: random
graph_format: script
graph_keep: all
emulate: false
