import pytest

from tp_runtime.models.layers.sharding import split, split_heads


@pytest.mark.parametrize("size", [7, 170, 576, 1536, 14336, 49152, 128256, 151936])
def test_ranges_cover_the_size_once_and_are_nearly_equal(size):
    for parts in range(1, 8):
        ranges = split(size, parts)
        assert [index for part in ranges for index in range(part.start, part.stop)] == list(range(size))
        assert min(map(len, ranges)) > 0
        assert max(map(len, ranges)) <= 1.125 * size / parts + 1


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (32, 8), (14, 2), (6, 1), (12, 12)])
def test_every_query_head_is_on_one_rank_with_its_kv_head(heads, kv_heads):
    group = heads // kv_heads
    for ranks in range(1, heads + 1):
        shares = split_heads(heads, kv_heads, ranks)
        assert len(shares) == ranks
        assert [head for share in shares for head in range(heads)[share.queries.slice]] == list(range(heads))
        for share in shares:
            assert {head // group for head in range(heads)[share.queries.slice]} == set(
                range(kv_heads)[share.keys.slice]
            )


def test_kv_groups_stay_whole_while_there_are_enough():
    assert [len(share.queries) for share in split_heads(9, 3, 2)] == [6, 3]
