"""Train a tiny model of the first codebook's tokens, then take DPO steps on the packed pairs.

Usage, after `audiotok demo`: python examples/train_tiny.py audiotok-demo/store audiotok-demo/out/dpo
"""

import copy
import sys

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import audiotok

EPOCHS, BATCH_SIZE, BETA = 12, 8, 0.1


class TokenModel(nn.Module):
    def __init__(self, codes: int, width: int = 48) -> None:
        super().__init__()
        self.embed, self.out = nn.Embedding(codes, width), nn.Linear(width, codes)
        self.recur = nn.GRU(width, width, batch_first=True)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """Each clip's log-probability, from tokens [clips, frames, codebooks] and their mask."""
        first = tokens[:, :, 0]
        logits = self.out(self.recur(self.embed(first[:, :-1]))[0])
        return -(nn.functional.cross_entropy(logits.mT, first[:, 1:], reduction="none") * mask[:, 1:]).sum(dim=1)


def step(optimizer: torch.optim.Optimizer, loss: Tensor) -> float:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def main(store: str, dpo_folder: str) -> None:
    torch.manual_seed(0)
    data = audiotok.open_dataset(store, split="train", columns=["tokens"])
    pairs = audiotok.open_pairs(dpo_folder, split="train")
    model = TokenModel(pairs.layout["pad_values"][0])  # a codebook is padded with its own size

    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for epoch in range(EPOCHS):
        stream = data.stream(epoch=epoch, batch_size=BATCH_SIZE)
        losses = [
            step(optimizer, -model(batch["tokens"], batch["tokens_mask"]).sum() / batch["tokens_mask"][:, 1:].sum())
            for batch in DataLoader(stream, BATCH_SIZE, collate_fn=audiotok.collate)
        ]
        print(f"tokens, epoch {epoch}: loss {sum(losses) / len(losses):.3f}")

    reference = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for epoch in range(EPOCHS):
        losses = []
        for batch in DataLoader(pairs, BATCH_SIZE, shuffle=True, collate_fn=audiotok.collate):
            sides = [(batch[side], batch[f"{side}_mask"]) for side in ("chosen", "rejected")]
            chosen, rejected = (model(*side) - reference(*side) for side in sides)
            losses.append(step(optimizer, -nn.functional.logsigmoid(BETA * (chosen - rejected)).mean()))
        print(f"DPO, epoch {epoch}: loss {sum(losses) / len(losses):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
