# Settings, their types and their defaults are declared in orchestrator/plan/*schema.py.
# `python -m orchestrator --help` lists them.
defaults:
  - _self_
  - model: null
  - op: null
  - collective: null
  - launcher: local
  - search: null
  - timer: auto
  - network: custom
  - precision: auto
  - executor: eager
  # Last, so that a preset such as fsdp_compile can choose the executor.
  - strategy: single
