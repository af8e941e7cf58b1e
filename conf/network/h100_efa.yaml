# AWS p5: 8 H100 SXM and 3.2 Tb/s of EFA a node. Between nodes, from one all-reduce on 2 nodes in
# github.com/aws-samples/awsome-distributed-training. Within a node, as h100_ib400.
name: h100_efa
