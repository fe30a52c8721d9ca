"""Train a tiny language model on the first codebook's tokens, then fine-tune it on preference pairs with DPO.

Usage, after `audiotok demo`: python examples/train_tiny.py audiotok-demo/store audiotok-demo/out/dpo
"""

import copy
import sys

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import audiotok

EPOCHS = 12
BATCH_SIZE = 8
DPO_BETA = 0.1


class TokenModel(nn.Module):
    """A GRU that predicts the next token of the first codebook."""

    def __init__(self, codebook_size: int, width: int = 48) -> None:
        super().__init__()
        self.embedding = nn.Embedding(codebook_size, width)
        self.head = nn.Linear(width, codebook_size)
        self.gru = nn.GRU(width, width, batch_first=True)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """Return each clip's log-probability, given tokens [clips, frames, codebooks] and a mask [clips, frames]."""
        inputs = tokens[:, :-1, 0]
        targets = tokens[:, 1:, 0]
        hidden, _ = self.gru(self.embedding(inputs))
        logits = self.head(hidden)
        token_losses = nn.functional.cross_entropy(logits.mT, targets, reduction="none")
        return -(token_losses * mask[:, 1:]).sum(dim=1)


def optimizer_step(optimizer: torch.optim.Optimizer, loss: Tensor) -> float:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def main(store: str, dpo_folder: str) -> None:
    torch.manual_seed(0)
    dataset = audiotok.open_dataset(store, split="train", columns=["tokens"])
    pairs = audiotok.open_pairs(dpo_folder, split="train")
    codebook_size = pairs.layout["pad_values"][0]  # a codebook's padding value is its size
    model = TokenModel(codebook_size)

    # Train on next-token prediction.
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for epoch in range(EPOCHS):
        stream = dataset.stream(epoch=epoch, batch_size=BATCH_SIZE)
        losses = []
        for batch in DataLoader(stream, BATCH_SIZE, collate_fn=audiotok.collate):
            log_probs = model(batch["tokens"], batch["tokens_mask"])
            target_count = batch["tokens_mask"][:, 1:].sum()
            losses.append(optimizer_step(optimizer, -log_probs.sum() / target_count))
        print(f"tokens, epoch {epoch}: loss {sum(losses) / len(losses):.3f}")

    # Fine-tune with DPO, against a frozen copy of the model.
    reference = copy.deepcopy(model).requires_grad_(False)

    def log_ratio(tokens: Tensor, mask: Tensor) -> Tensor:
        return model(tokens, mask) - reference(tokens, mask)

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for epoch in range(EPOCHS):
        losses = []
        for batch in DataLoader(pairs, BATCH_SIZE, shuffle=True, collate_fn=audiotok.collate):
            chosen = log_ratio(batch["chosen"], batch["chosen_mask"])
            rejected = log_ratio(batch["rejected"], batch["rejected_mask"])
            loss = -nn.functional.logsigmoid(DPO_BETA * (chosen - rejected)).mean()
            losses.append(optimizer_step(optimizer, loss))
        print(f"DPO, epoch {epoch}: loss {sum(losses) / len(losses):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
