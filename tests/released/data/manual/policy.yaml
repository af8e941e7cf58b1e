# policy.yaml
thresholds: {time: 3%, compile: off}
floors: {time: 1 us}
fail_on:
  missing: true
  different_hardware: true
cases:
  - match: {model: gpt2*, executor: [compile, triton]}
    thresholds: {time: 5%}
    floors: {memory: 64 MiB}
  - match: {op: add, shape: [1024]}
    quarantine: its time is mostly the launch
