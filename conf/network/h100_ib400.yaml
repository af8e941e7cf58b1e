# 8 H100 SXM a node, with 400 Gb/s for each. From the nccl-tests logs of 1 and 10 nodes in
# github.com/xxrjun/nccl-tests-cluster.
name: h100_ib400
