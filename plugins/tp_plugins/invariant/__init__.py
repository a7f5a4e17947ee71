"""The operators of `batch_invariant=True`, whose result for a token does not depend on the batch.

- Where a sum is split, the model's shape and the token's position decide the splits, and the batch never does.
- A sum outside the tensor cores is made by one binary for every batch, since its order is the compiler's choice.
- Multiplies and adds are not fused, so variants of a kernel round alike.

Variants then differ only in their tiles. That leaves one assumption, which each rank checks on its card: a tensor core
sums along K in the same order for any tile, and zeros change nothing.
"""
