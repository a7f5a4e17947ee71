"""Any family's log-probabilities under an adapter, on one rank in this process."""

import contextlib
import itertools
import queue
import tempfile
from pathlib import Path

import torch

from tests.support.local import LocalRank
from tp_plugins.metadata import MetadataBuilder
from tp_runtime.adapters.disk import Disk
from tp_runtime.adapters.reader import Reader
from tp_runtime.checkpoints import Checkpoint
from tp_runtime.loader.executor_config import make_executor_config
from tp_runtime.options import Options
from tp_workers.adapters import AdapterStore
from tp_workers.protocol.adapter_messages import Commit, Stage

CPU = torch.device("cpu")


@contextlib.contextmanager
def read_adapter(model, adapter, dummy=False):
    checkpoint = Checkpoint.open(model, dummy)
    with tempfile.TemporaryDirectory() as folder:
        config = make_executor_config(checkpoint, Options(), "cpu")
        yield Reader(checkpoint, config, Disk(Path(folder), None, bool, print)).from_folder("adapter", adapter)


def score(model, tokens, adapter=None, engine="cpu", device=CPU, decoded=0, **options):
    """[len(tokens), vocabulary]. The last `decoded` tokens take a step each."""
    rank = LocalRank(model, device, **{"dtype": "float32"} | options)
    with contextlib.closing(AdapterStore(rank.build, rank.stored, rank.context)) as store:
        if adapter:
            with read_adapter(model, adapter, options.get("load_format") == "dummy") as version:
                _install(store, version, device)
        builder, body = MetadataBuilder(rank.build.limits, store.table), rank.program(engine)
        head, rows = rank.program(engine, "adapted_head"), []
        edges = [0, *range(len(tokens) - decoded, len(tokens) + 1)]
        for start, stop in itertools.pairwise(edges):
            batch = builder.build(rank.sequences(tokens[start:stop], [stop - start], [start], [int(bool(adapter))]))
            rows.append(head(batch, body(batch, batch.tokens)[0])[0].float().log_softmax(1).cpu())
    return torch.cat(rows)


def _install(store, version, device):
    store.pool, replies = torch.empty(1, version.description.size, dtype=torch.uint8, device=device), queue.Queue()
    store.dispatch(Stage(1, version.file.path, version.description.contents, 0), replies.put)
    assert not replies.get().error
    store.dispatch(Commit(1, 1), replies.put)
