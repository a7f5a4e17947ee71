"""The ranks of a peer all-reduce, in one process."""

import torch

from tp_plugins.all_reduce import LINE, Layout, PeerBuffers


def local_group(ranks, rows, row_bytes, device):
    layout = Layout(ranks, rows, -(-row_bytes // LINE) * LINE)
    memory = torch.zeros(ranks, layout.nbytes // 8, dtype=torch.int64, device=device)
    addresses = torch.tensor([own.data_ptr() for own in memory], device=device)
    return [PeerBuffers(layout, rank, own, addresses) for rank, own in enumerate(memory)]


def in_turn(group, launch):
    """Each rank's `launch(peers)`, where kernels cannot run at once.

    All ranks first run with the failure flag up, so that they send and do not wait. Then each takes back its own
    counts and runs again, and finds the others' terms. The timeout is zero, so a flag that is missing fails.
    """
    flags = [peers.own[LINE // 8 :].view(-1, LINE // 8)[: peers.layout.rows, peers.rank] for peers in group]
    counts = [own.clone() for own in flags]
    for peers in group:
        peers.failure.fill_(1)
        launch(peers)
        peers.failure.zero_()
    for own, before in zip(flags, counts, strict=True):
        own.copy_(before)
    results = [launch(peers) for peers in group]
    assert not any(peers.failure for peers in group)
    return results
