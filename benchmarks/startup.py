"""Seconds from `import tp_runtime` until an `LLM` with random weights is ready. It prints a JSON line.

python benchmarks/startup.py benchmarks/shapes/8b --cold    with an empty Triton cache
python benchmarks/startup.py benchmarks/shapes/8b           with your own, which an earlier start has filled
"""

import argparse
import json
import os
import tempfile
import time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--options", type=json.loads, default={}, help="options of LLM, as JSON")
    given = parser.parse_args()
    os.environ["RAY_ADDRESS"] = "local"  # the ranks of an embedded Ray inherit this environment
    with tempfile.TemporaryDirectory() as empty:
        if given.cold:
            os.environ["TRITON_CACHE_DIR"] = empty
        start = time.perf_counter()
        from tp_runtime import LLM

        imported = time.perf_counter() - start
        with LLM(given.model, load_format="dummy", **given.options):
            ready = time.perf_counter() - start
    print(json.dumps({"cold": given.cold, "import_s": round(imported, 1), "ready_s": round(ready, 1)}))


if __name__ == "__main__":
    main()
