import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from fusewright.disk_cache import DiskCache
from fusewright.files import MIB


def test_only_its_owner_has_access_whatever_the_umask():
    cache, before = DiskCache(1), os.umask(0)
    try:
        cache.write("key", "a", b"one")
    finally:
        os.umask(before)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache.folder, cache.folder / "key.a")] == [
        0o700,
        0o600,
    ]


def test_a_folder_that_others_can_write_to_is_not_used():
    cache = DiskCache(1)
    cache.write("key", "a", b"one")
    cache.folder.chmod(0o777)
    assert list(cache.read("key")) == []
    with pytest.raises(PermissionError, match="others can write"):
        cache.write("key", "b", b"two")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_user_s_entry_is_not_read():
    cache = DiskCache(1)
    cache.write("key", "a", b"one")
    os.chown(cache.folder / "key.a", 12345, 12345)
    assert list(cache.read("key")) == []


def test_an_entry_under_another_name_is_not_read():
    cache = DiskCache(1)
    cache.write("key", "a", b"one")
    (cache.folder / "key.a").rename(cache.folder / "other.a")
    assert list(cache.read("other")) == []


def test_the_least_recently_used_make_room():
    cache, third = DiskCache(1), bytes(MIB // 3 - 200)
    for age, key in enumerate("abc"):
        cache.write(key, "x", third)
        os.utime(cache.folder / f"{key}.x", (age, age))
    assert list(cache.read("a")) == [third]
    cache.write("d", "x", third)
    assert sorted(path.stem for path in cache.folder.iterdir()) == ["a", "c", "d"]
    with pytest.raises(OSError, match="needs 2 MiB, more than compile_cache_mib"):
        cache.write("e", "x", bytes(MIB))


def test_writers_readers_and_evictions_at_once_give_only_whole_entries():
    def use(worker):
        cache, seen = DiskCache(1), []
        for turn in range(30):
            cache.write(f"key{turn % 7}", "x", bytes([worker]) * 200_000)
            seen += cache.read(f"key{turn % 7}")
        return seen

    with ThreadPoolExecutor(4) as pool:
        seen = [data for own in pool.map(use, range(4)) for data in own]
    assert seen and all(data == data[:1] * 200_000 for data in seen)
    assert sum(path.stat().st_size for path in DiskCache(1).folder.iterdir()) <= MIB
