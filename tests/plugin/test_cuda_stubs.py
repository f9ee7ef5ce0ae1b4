"""The stubs for CUDA events and streams work inside their scope and are gone outside it."""

import threading

import pytest
import torch

from cpu_backend.plugin.compat.cuda_stubs import cuda_stubs


def snapshot():
    modules = (torch, torch.cuda, torch.accelerator)
    return {
        (module.__name__, name): value
        for module in modules
        for name, value in vars(module).items()
        if callable(value)
    }


@pytest.mark.parametrize("module", [torch, torch.cuda], ids=["torch", "torch.cuda"])
def test_events_and_streams_are_inert(module):
    with cuda_stubs():
        start, end = module.Event(enable_timing=True), module.Event(blocking=True)
        stream = module.Stream(device="cuda:0", priority=-1)
        start.record()
        with torch.cuda.stream(stream):
            end.record(stream)
            end.wait(stream)
        stream.wait_event(end)
        stream.wait_stream(torch.cuda.current_stream())
        stream.synchronize()
        end.synchronize()
        torch.cuda.synchronize()
        torch.accelerator.synchronize()
        torch.accelerator.empty_cache()
        assert end.query() and stream.query() and stream.record_event().query()
        assert start.elapsed_time(end) == 0
    assert not torch.cuda.is_initialized()


def test_nested_scopes_restore_torch_only_at_the_end():
    before = snapshot()
    with cuda_stubs():
        inside = snapshot()
        with cuda_stubs():
            assert snapshot() == inside
        assert snapshot() == inside != before
    assert snapshot() == before


def test_an_exception_restores_torch():
    before = snapshot()
    with pytest.raises(KeyError), cuda_stubs(), cuda_stubs():
        raise KeyError
    assert snapshot() == before


def test_torch_compile_is_off_only_inside():
    graphs = []
    double = torch.compile(lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph)
    with cuda_stubs():
        assert double(torch.ones(1)) == 2
    assert not graphs
    assert double(torch.ones(1)) == 2
    assert len(graphs) == 1


def test_scopes_of_two_threads_may_close_in_any_order():
    before = snapshot()
    opened, may_close = threading.Event(), threading.Event()

    def hold():
        with cuda_stubs():
            opened.set()
            may_close.wait(60)

    thread = threading.Thread(target=hold)
    with cuda_stubs():
        thread.start()
        assert opened.wait(60)
    assert snapshot() != before
    may_close.set()
    thread.join()
    assert snapshot() == before
