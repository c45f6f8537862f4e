"""bitsandbytes' 4-bit embedding deep-copies the scales of its whole table on each lookup: rule `quant-state-copy`."""

import bitsandbytes as bnb
import torch

from fixed_inductor import verify


def main() -> None:
    torch.manual_seed(0)
    embedding = bnb.nn.EmbeddingNF4(16384, 256).to("cuda" if torch.cuda.is_available() else "cpu")
    ids = torch.tensor([7], device=embedding.weight.device)
    print(verify(embedding, ids))  # The values are the same. Compare the peak memory.


if __name__ == "__main__":
    main()
