"""A rank's reads of files that only the driver has."""

import os
import random

import pytest
from msgspec.structs import replace

from tp_plugins.errors import ModelError
from tp_workers.weights.driver_files import DriverFiles, answer

DATA = random.Random(0).randbytes(9 << 20)


class Driver:
    """Has the file `theirs` at whatever path a rank names."""

    def __init__(self, theirs):
        self._theirs, self.sent = theirs, []

    def __call__(self, question):
        data = answer(replace(question, path=str(self._theirs)))
        self.sent += [len(data)] if question.count else []
        return data


def read(files, path, offset, count):
    target = bytearray(count)
    files.read_into(str(path), offset, memoryview(target))
    return target


@pytest.fixture
def theirs(tmp_path):
    (tmp_path / "theirs").write_bytes(DATA)
    return tmp_path / "theirs"


def test_any_range_arrives_whole(theirs, tmp_path):
    files, generator = DriverFiles(Driver(theirs)), random.Random(1)
    for _ in range(40):
        offset = generator.choice([0, (4 << 20) - 1, generator.randrange(len(DATA))])
        count = min(generator.choice([0, 1, 5000, 4 << 20, len(DATA)]), len(DATA) - offset)
        assert read(files, tmp_path / "absent", offset, count) == DATA[offset : offset + count]


def test_small_neighbouring_reads_are_one_fetch(theirs, tmp_path):
    files = DriverFiles(driver := Driver(theirs))
    for offset in range(0, 1 << 20, 4096):
        read(files, tmp_path / "absent", offset, 4096)
    assert len(driver.sent) == 1


def test_a_shared_file_is_read_in_place(theirs):
    assert read(DriverFiles(driver := Driver(theirs)), theirs, 5, 100) == DATA[5:105]
    assert not driver.sent


def test_another_file_at_the_same_path_is_not_used(theirs, tmp_path):
    (tmp_path / "ours").write_bytes(bytes(len(DATA)))
    os.utime(tmp_path / "ours", (1, 1))
    assert read(DriverFiles(Driver(theirs)), tmp_path / "ours", 5, 100) == DATA[5:105]


def test_a_file_that_the_driver_has_cut_short_is_named(theirs, tmp_path):
    with pytest.raises(ModelError, match=f"absent at byte {len(DATA)}"):
        read(DriverFiles(Driver(theirs)), tmp_path / "absent", len(DATA) - 1, 2)
