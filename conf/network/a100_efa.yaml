# AWS p4de: 8 A100 80 GB and 4 x 100 Gb/s of EFA a node. Within a node, from
# github.com/ai-dynamo/aiconfigurator. Between nodes, from one all-reduce on 2 nodes in
# github.com/aws-samples/awsome-distributed-training.
name: a100_efa
