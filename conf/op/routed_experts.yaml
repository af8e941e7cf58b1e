# A DeepSeek-style mixture-of-experts layer.
family: layer
kind: routed_experts
