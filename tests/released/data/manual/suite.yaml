settings:            # for every point
  model: gpt2
  replicates: 3
matrix:              # every combination
  strategy: [ddp, fsdp]
  batch_size: [8, 16]
  env:               # an entry may set several keys together
    - {NCCL_ALGO: Ring}
    - {NCCL_ALGO: Tree, NCCL_PROTO: LL}
exclude:             # drops the combinations that match all keys of an entry
  - {strategy: ddp, batch_size: 16}
include:             # adds points, each on top of `settings`
  - {strategy: single, batch_size: 8}
