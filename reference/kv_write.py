"""The KV write in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor


def kv_write(k: Tensor, v: Tensor, k_pages: Tensor, v_pages: Tensor, slots: Tensor) -> None:
    """Store row `i` of `k` and `v` in slot `slots[i]`, unless that is negative."""
    flat = [pages.view(-1, *pages.shape[2:]) for pages in (k_pages, v_pages)]
    if not slots.is_cpu or int(slots.min()) < 0:
        # Dropping the padding would make the host wait for a count. So padding repeats the write
        # of the highest slot or, where there is nothing but padding, puts back what slot 0 holds.
        rows = torch.where(slots < 0, slots.argmax(), torch.arange(len(slots), device=slots.device))
        slots = slots[rows]
        padding = (slots < 0)[:, None, None]
        k = torch.where(padding, flat[0][:1], k[rows])
        v = torch.where(padding, flat[1][:1], v[rows])
        slots = slots.clamp(min=0)
    flat[0].index_put_((slots,), k)
    flat[1].index_put_((slots,), v)
