"""Start-up's compilation, in a process without Triton's interpreter."""

import json

import psutil

from tests.support.sandbox import run_without_interpreter


def start(case, cache):
    done = run_without_interpreter("tests.support.compile_ahead", case, TRITON_CACHE_DIR=str(cache))
    assert not done.stderr  # the workers share that pipe, so by now they have ended or closed it
    return json.loads(done.stdout)


def test_workers_compile_every_kernel_and_a_second_start_needs_none(tmp_path):
    for case in ("plain", "no_workers"):
        seen = start(case, tmp_path)
        assert "_soft_cap" in seen["loaded"] and len(seen["loaded"]) > 1
        assert not (seen["compiled_here"] or seen["warnings"] or seen["children"])


def test_a_rank_whose_workers_die_compiles_for_itself_and_says_so(tmp_path):
    seen = start("workers_killed", tmp_path)
    (warning,) = seen["warnings"]
    assert f"failed on {len(seen['compiled_here'])} kernels" in warning and "its worker has died" in warning
    assert "_soft_cap" in seen["compiled_here"] and not seen["children"]


def test_a_kernels_own_error_is_raised_in_the_rank(tmp_path):
    seen = start("wrong_kernel", tmp_path)
    assert "power of 2" in seen["error"] and not seen["children"]


def test_workers_end_with_a_killed_rank(tmp_path):
    pids = start("rank_killed", tmp_path)
    running = [
        process for process in psutil.process_iter(["cmdline"]) if process.pid in pids and process.info["cmdline"]
    ]
    assert len(pids) > 1 and not running
