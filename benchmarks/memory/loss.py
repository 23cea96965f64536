"""The peak memory of the loss, forward and backward, with LLaDA2 mini's output layer."""

import argparse
import sys
import time

import torch

from ds_train.distributed.devices import peak_memory_bytes
from ds_train.nn.cross_entropy import score

VOCABULARY, TARGET_SHARE = 157_184, 0.25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16_384)
    parser.add_argument("--width", type=int, default=2048)
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    # Filled in place, so that the peak so far is what is held now.
    hidden = torch.empty(arguments.tokens, arguments.width, device=device).normal_()
    weight = torch.empty(VOCABULARY, arguments.width, device=device).normal_(std=0.02)
    targets = torch.randint(VOCABULARY, (arguments.tokens,), device=device)

    before, started = peak_memory_bytes(device), time.monotonic()
    scores = score(hidden.requires_grad_(), weight.requires_grad_(), targets, with_entropy=True)
    loss = (scores.loss + scores.entropy).mean()
    loss.backward()
    print(f"loss {loss.item():.3f}, in {time.monotonic() - started:.0f} s")
    added, logits = peak_memory_bytes(device) - before, 4 * arguments.tokens * VOCABULARY
    share = added / logits
    gradients = hidden.grad.nbytes + weight.grad.nbytes
    print(
        f"peak {added / 2**30:.2f} GiB, of which the two gradients are {gradients / 2**30:.2f} GiB"
    )
    print(f"{share:.1%} of the logits' {logits / 2**30:.2f} GiB (target {TARGET_SHARE:.0%})")
    sys.exit(share >= TARGET_SHARE)


if __name__ == "__main__":
    main()
