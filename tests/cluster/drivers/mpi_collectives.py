"""Under `mpirun -n 3`: ranks 0 and 2 form a group, and rank 2 prints what it gets."""

import json

import torch
from mpi4py import MPI

from tp_workers.distributed.mpi import Broadcast, connect

world, results = MPI.COMM_WORLD, {}
store = Broadcast(world)
if world.rank == 0:
    store.post("id", b"\0" + b"\xff" * 126 + b"\0")
results["id"] = store.wait_for("id").hex()
if world.rank != 1:
    group = connect(world, (0, 2), world.rank, torch.device("cpu"), store)
    for kind in ("bfloat16", "float16", "float32", "float64", "int32"):
        mine = torch.full([2], world.rank + 1, dtype=getattr(torch, kind))
        outputs = group.all_reduce(mine.clone()), group.all_gather(mine)
        results[kind] = [output.tolist() for output in outputs]
if world.rank == 2:
    print(json.dumps(results))
