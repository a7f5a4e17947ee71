from tests.support.batch_files import completion_line, read_rows, write_lines
from tests.support.commands import command_running, survivors
from tests.support.serving import wait_until


def test_batch_ends_quietly_with_whole_rows_and_leaves_nothing(zoo, tmp_path):
    source, output, log, model = tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "log", zoo.model("llama")
    write_lines(source, [completion_line(str(index), str(model), "Hi") for index in range(5000)])
    arguments = ["batch", model, "-i", source, "-o", output, "--engine", "cpu", "--max-num-seqs", 1]
    with command_running(arguments, log) as driver:
        wait_until(lambda: driver.poll() is not None or (output.exists() and output.stat().st_size), 180)
        before, children = log.read_text(), driver.children(recursive=True)
        driver.terminate()
        assert driver.wait(60) == 143, log.read_text()
    assert log.read_text() == before
    assert 0 < len(read_rows(output)) < 5000
    wait_until(lambda: not survivors(children))
