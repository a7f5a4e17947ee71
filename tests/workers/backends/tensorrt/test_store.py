import os
from concurrent.futures import ThreadPoolExecutor

from tp_workers.backends.tensorrt.store import Store


def test_readers_beside_writers_see_a_whole_entry(tmp_path):
    versions = [bytes([index]) * 200_000 for index in range(4)]

    def write_and_read(data):
        store = Store(tmp_path / "cache")
        return {store.put("plan", data) or store.get("plan") for _ in range(20)}

    with ThreadPoolExecutor(len(versions)) as pool:
        assert set().union(*pool.map(write_and_read, versions)) <= set(versions)
    assert os.listdir(tmp_path / "cache") == ["plan"]


def test_what_a_crash_leaves_reads_as_absent_and_is_cleared_later(tmp_path):
    store = Store(tmp_path)
    store.put("plan", b"content")
    whole = (tmp_path / "plan").read_bytes()
    for length in range(len(whole)):
        (tmp_path / "plan").write_bytes(whole[:length])
        assert store.get("plan") is None
    for name in ("old.partial", "recent.partial"):
        (tmp_path / name).touch()
    os.utime(tmp_path / "old.partial", (0, 0))
    store.put("plan", b"content")
    assert (store.get("plan"), sorted(os.listdir(tmp_path))) == (b"content", ["plan", "recent.partial"])


def test_a_cache_that_cannot_be_written_is_always_empty(tmp_path):
    (tmp_path / "file").touch()
    store = Store(tmp_path / "file" / "cache")
    store.put("plan", b"content")
    assert store.get("plan") is None


def test_the_least_recently_used_entries_go_past_the_limit(tmp_path):
    store = Store(tmp_path, max_bytes=3500)
    for age, name in enumerate("abc"):
        store.put(name, bytes(1000))
        os.utime(tmp_path / name, (age, age))
    assert store.get("a")
    store.put("d", bytes(1000))
    assert sorted(os.listdir(tmp_path)) == ["a", "c", "d"]
