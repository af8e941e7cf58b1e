# 8 H200 SXM a node, with 400 Gb/s for each. The links of h100_ib400, which the H200 figures in
# github.com/ai-dynamo/aiconfigurator bear out within a node.
name: h200_ib400
