# Health check of an allocation: each device and each link, with PASS or FAIL for each node.
one_allocation: true
settings:
  oversubscribe: false
include:
  - {collective: device_matmul, steps: 100}
  - {collective: device_copy}
  - {collective: all_gather, collective.span: node}
  - {collective: all_gather, collective.span: across}
  - {collective: all_gather, collective.span: pairs}
  - {collective: all_reduce}
  - {collective: all_gather}
  - {collective: reduce_scatter}
