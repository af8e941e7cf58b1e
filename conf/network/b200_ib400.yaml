# 8 B200 a node, with 400 Gb/s for each. Within a node, from github.com/ai-dynamo/aiconfigurator.
# Between nodes, as h100_ib400.
name: b200_ib400
