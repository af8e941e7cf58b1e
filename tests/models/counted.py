"""Models whose tokens, FLOPs or outputs are not what their settings suggest."""

import time
from types import SimpleNamespace

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(8, 4), nn.Linear(4, 4)

    def forward(self, input_ids, attention_mask=None):
        return SimpleNamespace(loss=(self.head(self.table(input_ids)) - 1).square().mean())


def padded(batch_size, seq_len):
    ids, mask = torch.ones(batch_size, seq_len // 2).long(), torch.arange(seq_len // 2) < 2
    return Net(), {"input_ids": ids, "attention_mask": mask.expand_as(ids)}


class Rows(torch.utils.data.Dataset):
    """Each has 2 tokens of 8, and the last data-parallel rank is slow to read one."""

    def __init__(self, slow):
        self.slow = slow

    def __len__(self):
        return 8

    def __getitem__(self, index):
        time.sleep(0.05 * self.slow)
        return {"input_ids": torch.full((8,), index), "attention_mask": torch.arange(8) < 2}


def loaded(batch_size, data_rank, data_ranks):
    rows = Rows(slow=data_rank == data_ranks - 1)
    return Net(), torch.utils.data.DataLoader(rows, batch_size, shuffle=True, num_workers=1)


def growing():
    return Net(), (torch.ones(2, length).long() for length in range(1, 6))


def sequence_first(batch_size, seq_len):
    return Net(), (torch.ones(seq_len, batch_size).long() for _ in range(9))


def sleeping():
    net = Net()
    net.register_forward_hook(lambda *_: time.sleep(0.01))
    return net, torch.ones(2, 4).long()
