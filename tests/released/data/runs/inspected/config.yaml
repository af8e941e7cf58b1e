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
  family: file
  name: file
  path: own.py:model
  blocks: null
strategy:
  name: single
executor:
  name: compile
  tune_matmuls: false
  cudagraphs: false
  scope: model
  mode: default
  backend: aot_eager
  fullgraph: false
  cache: warm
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
seq_len: 4
phase: train
checkpointing: none
optimizer: adamw
optimizer_impl: fused
lr: 0.0001
grad_clip: null
warmup: 1
steps: 3
check: true
breakdown: false
profile: true
graphs: true
graph_executors:
- aot_eager
graph_inputs: random
graph_format: script
graph_keep: all
emulate: false
