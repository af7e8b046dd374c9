"""Small transformers whose every choice is drawn from a seed, with no parameter at 0 or 1."""

import random
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from xplinear._models.compile import backend

compiled = partial(torch.compile, backend=backend, fullgraph=True)
WIDTH = 48


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * wide.to(x.dtype)


def rotated(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


class Block(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.heads, self.shared = rng.choice([(1, 1), (4, 4), (4, 2), (6, 1)])
        self.depth, inner = rng.choice([8, 20, 32]), rng.choice([40, 64, 131])
        self.is_pre_norm, self.rotates, self.is_gated = (rng.random() < 0.5 for _ in range(3))
        norm = rng.choice([nn.LayerNorm, RMSNorm, partial(nn.RMSNorm, eps=1e-6)])
        self.norms = nn.ModuleList([norm(WIDTH), norm(WIDTH)])
        heads = self.heads, self.shared, self.shared
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, count * self.depth) for count in heads)
        self.out, self.down = nn.Linear(self.heads * self.depth, WIDTH), nn.Linear(inner, WIDTH)
        self.gate, self.up = nn.Linear(WIDTH, inner), nn.Linear(WIDTH, inner)
        self.act = rng.choice([nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.ReLU(), nn.Tanh()])

    def attend(self, x, mask, cos, sin):
        q, k, v = (layer(x).unflatten(-1, (-1, self.depth)).transpose(1, 2) for layer in self.qkv)
        if self.rotates:
            q, k = (rotated(each, cos[:, : self.depth], sin[:, : self.depth]) for each in (q, k))
        y = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return self.out(y.transpose(1, 2).flatten(2))

    def feed(self, x, *_):
        return self.down(
            self.act(self.gate(x)) * self.up(x) if self.is_gated else self.act(self.up(x))
        )

    def forward(self, x, *others):
        for norm, part in zip(self.norms, (self.attend, self.feed), strict=True):
            x = x + part(norm(x), *others) if self.is_pre_norm else norm(x + part(x, *others))
        return x


class Encoder(nn.Module):
    """`head` gets the last states."""

    def __init__(self, seed, blocks=1, head=None):
        super().__init__()
        rng = random.Random(seed)
        self.blocks, self.head = nn.ModuleList(Block(rng) for _ in range(blocks)), head
        self.adds_mask = rng.random() < 0.5
        for parameter in self.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
        self.eval()

    def forward(self, x, is_token):
        mask = is_token[:, None, None, :]
        if self.adds_mask:
            mask = torch.where(mask, 0.0, torch.finfo(x.dtype).min).to(x.dtype)
        angles = (torch.arange(x.shape[1])[:, None] * torch.arange(32) / 9).to(x.dtype)
        others = mask, angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, *others)
        return self.head(x) if self.head else x


def batch(*lengths, dtype=torch.float32):
    is_token = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return torch.randn(*is_token.shape, WIDTH).to(dtype), is_token


def assert_near(found, wanted, share=1e-5):
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    assert (found.double() - wanted.double()).norm() <= share * wanted.double().norm()
