"""The order of start-up's compilations."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tp_plugins.launcher import Launcher, compiling

active_mode = pytest.importorskip("triton.runtime._async_compile").active_mode


def test_kernels_compile_once_all_are_asked_for_and_beside_a_librarys_own_work():
    began, seen = threading.Event(), []
    with compiling(Launcher()) as compiler:
        ThreadPoolExecutor.submit(active_mode.get().executor, began.set)  # the pool's own `submit` needs a GPU
        compiler.meanwhile(lambda: seen.append((threading.current_thread(), began.wait(60))))
        assert not began.wait(0.1) and not seen
    assert seen == [(threading.current_thread(), True)]


def test_other_launchers_do_that_work_at_once():
    done = []
    Launcher().meanwhile(lambda: done.append(True))
    assert done
