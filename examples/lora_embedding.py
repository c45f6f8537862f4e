"""A LoRA embedding that casts its result back to the dtype of its ids: rule `embedding-recast`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fixed_inductor import fixed_inductor


class LoraEmbedding(nn.Module):
    def __init__(self, base: nn.Embedding, rank: int) -> None:
        super().__init__()
        self.base = base.requires_grad_(False)
        self.lora_a = nn.Parameter(torch.zeros(base.num_embeddings, rank))
        self.lora_b = nn.Parameter(torch.randn(rank, base.embedding_dim) / rank)

    def adapted(self, ids: Tensor) -> Tensor:
        return self.base(ids) + F.embedding(ids, self.lora_a) @ self.lora_b

    def forward(self, ids: Tensor) -> Tensor:
        previous_dtype = ids.dtype
        return self.adapted(ids).to(previous_dtype)


def main() -> None:
    embedding = LoraEmbedding(nn.Embedding.from_pretrained(torch.tensor([[0.25, 0.5, 0.75]])), rank=2)
    ids = torch.tensor([0])
    for name, model in ("eager", embedding), ("fixed-inductor", torch.compile(embedding, backend=fixed_inductor)):
        result = model(ids)
        print(f"{name}: {result.tolist()}, and the adapter {'learns' if result.requires_grad else 'gets no gradient'}")


if __name__ == "__main__":
    main()
