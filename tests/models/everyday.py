"""User models of the usual kinds."""

import torch
from torch import nn


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.TransformerEncoder(layer, 3), (torch.randn(2, 4, 16),)


def convolutions():
    def block():
        return nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU(inplace=True), nn.BatchNorm2d(2))

    return nn.Sequential(block().eval(), block()), (torch.randn(2, 2, 4, 4),)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes))
    tokens = torch.randint(32, (2, 8))
    return model, {"input_ids": tokens, "labels": tokens, "attention_mask": tokens > 3}


class Breaking(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        torch._dynamo.graph_break()
        return x.tanh()


def breaking():
    return nn.Sequential(Breaking(4, 4), Breaking(4, 4)), (torch.randn(2, 4),)
