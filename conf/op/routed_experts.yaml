# A mixture of experts in DeepSeek's style.
family: layer
kind: routed_experts
