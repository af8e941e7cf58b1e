# The root config selects an option for each group. Settings, with their types and defaults, are
# declared in Python: `python -m orchestrator +model=gpt2 --help` lists them.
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
