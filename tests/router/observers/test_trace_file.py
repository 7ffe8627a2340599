import json
import resource

from kvbus.router.observers.trace_file import TraceFile
from kvbus.router.record import TracedPrompt


def test_a_full_disk_leaves_no_half_line_in_the_trace(tmp_path, caplog):
    trace, prompt = TraceFile(path := tmp_path / "trace.jsonl"), TracedPrompt(0, 16, [1])
    trace.write(prompt, 1, 0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 20, limits[1]))
    try:
        trace.write(prompt, 2, 0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    trace.write(prompt, 3, 0)
    assert [json.loads(line)["output_length"] for line in path.read_text().splitlines()] == [1, 3]
    assert "cannot write the trace" in caplog.text
