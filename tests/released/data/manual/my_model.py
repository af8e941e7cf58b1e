# mine.py
import torch
from torch import nn


def make(device, batch_size, seq_len):
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True, device=device)
    model = nn.TransformerEncoder(layer, num_layers=6)
    return model, (torch.randn(batch_size, seq_len, 512, device=device),)
