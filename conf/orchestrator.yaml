# Every setting, its type and its default are declared in orchestrator/plan/schema.py.
# `python -m orchestrator --help` lists them.
defaults:
  - _self_
  - model: null
  - precision: auto
  - executor: eager
  # Last, so that a preset such as fsdp_compile can choose the executor.
  - strategy: single
