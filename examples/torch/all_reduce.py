"""Knows nothing of covey."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
size, total = dist.get_world_size(), torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print(total.item())
assert total.item() == size * (size + 1) // 2
dist.destroy_process_group()
