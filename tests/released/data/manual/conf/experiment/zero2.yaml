# @package _global_
# DIR/experiment/zero2.yaml, used as +experiment=zero2
defaults:
  - override /model: gpt2-large
  - override /strategy: fsdp_compile
strategy:
  reshard_after_forward: false
global_batch_size: 256
