"""Flow PDT at its `paper` size, from PyTorch's own layers."""

from typing import Any

import numpy as np
import torch
from torch import nn

from experiments.benchmark.peers.shared import ACTION, DEVICE, GPU, OBSERVATION, Task, Wrap, descent

CONTEXT, WIDTH, CHUNK, BATCH, CANDIDATES, STEPS = 2, 256, 8, 256, 32, 10


def mlp(inputs: int, outputs: int, *, layer_norm: bool = False) -> Any:
    layers: list[Any] = []
    for size in (inputs, 512, 512, 512):
        layers += [nn.Linear(size, 512), *[nn.LayerNorm(512)] * layer_norm, nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(512, outputs))


class Flow(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Linear(OBSERVATION, WIDTH)
        self.places = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        layer = nn.TransformerEncoderLayer(
            WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True
        )
        self.trunk = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), False)
        self.head = mlp(WIDTH + OBSERVATION + CHUNK * ACTION + 1, CHUNK * ACTION)
        self.hidden = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=DEVICE)

    def past(self, seen: Any) -> Any:
        tokens = self.trunk(self.embedding(seen) + self.places, self.hidden, is_causal=True)
        return torch.cat([tokens[:, -1], seen[:, -1]], -1)

    def arrival(self, past: Any, noisy: Any, times: Any) -> Any:
        return self.head(torch.cat([past, noisy, times], -1))


def update(wrap: Wrap) -> Task:
    """Pretraining, with its batch ready-made."""
    model = Flow().to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, weight_decay=0, fused=True)
    seen = torch.randn(BATCH, CONTEXT, OBSERVATION, device=DEVICE)
    chunks = torch.rand(BATCH, CHUNK * ACTION, device=DEVICE)

    @wrap
    def loss() -> Any:
        times = torch.rand(BATCH, 1, device=DEVICE)
        noisy = (1 - times) * torch.randn_like(chunks) + times * chunks
        with torch.autocast(DEVICE, torch.bfloat16, enabled=GPU):
            predicted = model.arrival(model.past(seen), noisy, times)
        return ((predicted.float() - chunks) / (1 - times).clamp(min=0.2)).square().mean()

    return descent(loss, model, optimizer)


def action(wrap: Wrap) -> Task:
    """Draws the candidates, and has twin critics choose one."""
    model = Flow().to(DEVICE).eval()
    size = CONTEXT * OBSERVATION + CHUNK * ACTION
    critics = [mlp(size, 1, layer_norm=True).to(DEVICE).eval() for _ in range(2)]

    @wrap
    def plan(seen: Any) -> Any:
        past = model.past(seen).expand(CANDIDATES, -1)
        chunks = torch.randn(CANDIDATES, CHUNK * ACTION, device=DEVICE)
        for step in range(STEPS):
            times = torch.full((CANDIDATES, 1), step / STEPS, device=DEVICE)
            chunks = chunks + (model.arrival(past, chunks, times) - chunks) / (STEPS - step)
        chunks = chunks.clamp(-1, 1)
        inputs = torch.cat([seen.flatten(1).expand(CANDIDATES, -1), chunks], -1)
        return chunks[(critics[0](inputs) + critics[1](inputs)).argmax(0)][0, :ACTION]

    seen = np.ones((1, CONTEXT, OBSERVATION), np.float32)
    return torch.inference_mode()(lambda: plan(torch.from_numpy(seen).to(DEVICE)).cpu().numpy())
