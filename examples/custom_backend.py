"""Register a backend with settings of your own under a name, for trainers that take the backend as a string."""

import torch
from torch import Tensor

from fixed_inductor import FixedInductor

audit = FixedInductor(action="report", ignore=["narrow-positions"])
torch._dynamo.register_backend(audit, name="audit")


@torch.compile(backend="audit")
def preference_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    return -torch.log(torch.sigmoid(chosen - rejected))


def main() -> None:
    print(f"loss: {preference_loss(torch.tensor(-60.0), torch.tensor(60.0))}")  # "report" changes nothing.
    for finding in audit.findings:
        print(f"line {finding.lineno}: {finding.rule}, fixed={finding.fixed}")


if __name__ == "__main__":
    main()
