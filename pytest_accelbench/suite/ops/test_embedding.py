import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_accelbench import AccelBench

from .common import SIZES, every_case


def embedding(ids: Tensor, table: Tensor) -> Tensor:
    return F.embedding(ids, table)


def reference(ids: Tensor, table: Tensor) -> Tensor:
    return table.gather(0, ids[:, None].expand(-1, table.shape[1]))


@every_case
def test_embedding(accelbench: AccelBench) -> None:
    size = SIZES[accelbench.case.size]
    ids = torch.randint(size.vocabulary, (size.tokens,))
    accelbench.using(reference=reference)(embedding, ids, torch.randn(size.vocabulary, size.hidden))
