"""The engine core: the scheduler, KV blocks, the adapters on the ranks, and recovery. It holds no tensor."""
