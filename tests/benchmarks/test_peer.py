from pathlib import Path

from benchmarks.peer import Peer
from cpu_backend.plugin.benchmark import Workload


def test_a_peer_leaves_its_log_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CPU_BACKEND_BENCH_DIR", str(tmp_path / "cache"))
    program = Path("bin/llama-bench")
    program.parent.mkdir()
    program.write_text("#!/bin/sh\ntouch llama.log\necho '\"avg_ts\": 12.5'\n")
    program.chmod(0o755)
    peer = Peer("ik_llama.cpp", program.parent, tmp_path / "model.gguf", 1, (), is_ik=True)

    assert peer.run(Workload(streams=1, prompt_tokens=1, steps=4)) == {"decode": 12.5}
    assert list(tmp_path.rglob("llama.log")) == [tmp_path / "cache/llama.log"]
