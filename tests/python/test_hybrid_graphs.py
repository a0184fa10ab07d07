"""om.Hybrid in CUDA graphs.

On the CPU a "replay" is a call that is told it is captured, and so is served by the same threads.
"""

import functools
import gc
import os
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

from cases import assert_right, replayed
from hybrids import RESIDENT, hybrid_of, whole_case
from octomoe.hybrid import experts as hybrid_module
from parts import CALLS, call_of, vary


def captured(device, call):
    """A function that replays `call`, and gives its result."""
    if device == "cpu":
        return mock.patch.object(hybrid_module, "is_capturing", mock.Mock(return_value=True))(call)
    return replayed(call)


def change_inputs(case):
    other = whole_case(case.x.device.type, len(case.x), hidden=case.x.shape[1])
    for own, new in ((case.x, other.x), (case.ids, other.ids), (case.weights, other.weights)):
        own.copy_(new)


def wait_until(is_done):
    """For another thread. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + 60
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("resident", ["scattered", "none"])
def test_every_call_has_the_bits_of_an_eager_one(device, resident):
    base = whole_case(device, bias=True, hidden=322)
    layer = hybrid_of(base, RESIDENT[resident], threads=3)
    for call in CALLS:
        case = vary(base, call)
        replay = captured(device, lambda case=case: call_of(layer, case))
        assert_right(case, replay())
        assert torch.equal(replay(), call_of(layer, case)), call


@pytest.mark.parametrize("shared", [False, True], ids=["own_memory", "one_workspace"])
def test_several_layers_and_sizes_replay_in_any_order(device, shared):
    wholes = [whole_case(device) for _ in range(3)]
    layers = list(map(functools.partial(hybrid_of, stream=False), wholes, RESIDENT.values()))
    cases = [whole_case(device, tokens) for tokens in (1, 70, 5)]
    size = wholes[0].experts.workspace_bytes(70, 3)
    workspace = torch.empty(size, dtype=torch.uint8, device=device) if shared else None

    def model(case):
        x = case.x
        for layer in layers:
            x = layer(x, case.ids, case.weights, add=x, workspace=workspace)
        return x

    replays = [captured(device, lambda case=case: model(case)) for case in cases]
    for _ in range(3 if device == "cpu" else 40):
        for case in cases:
            change_inputs(case)
        order = torch.randint(3, (6,)).tolist()
        results = [replays[index]() for index in order]  # With no wait between them.
        expected = list(map(model, cases))
        assert all(map(torch.equal, results, (expected[index] for index in order)))


def test_tokens_that_need_no_host_get_none_of_its_old_sums(device):
    case = whole_case(device)
    layer = hybrid_of(case)
    replay = captured(device, lambda: call_of(layer, case))
    assert_right(case, replay())
    case.ids[:] = case.ids.new_tensor(RESIDENT["scattered"])
    assert_right(case, replay())


def test_graphs_on_two_streams_overlap(cuda):
    cases = [whole_case(cuda, 40) for _ in range(2)]
    layer, streams = hybrid_of(cases[0], stream=False), [torch.cuda.Stream() for _ in cases]
    replays = [captured(cuda, lambda case=case: call_of(layer, case)) for case in cases]
    expected, results = [call_of(layer, case) for case in cases], []
    torch.cuda.synchronize()
    for index in [0, 1] * 100:
        with torch.cuda.stream(streams[index]):
            results.append(replays[index]())
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected * 100))


def test_a_graph_keeps_the_hosts_experts_until_it_goes(cuda):
    case = whole_case(cuda)
    layers = [hybrid_of(case, [])]
    weights = weakref.ref(layers[0].cpu_experts.down.data.untyped_storage())
    replay = captured(cuda, lambda: call_of(layers[0], case))
    layers.clear()
    gc.collect()
    assert_right(case, replay())
    assert weights() is not None
    del replay
    torch.cuda.synchronize()
    wait_until(lambda: weights() is None)


def test_a_long_batch_runs_on_the_host_and_streaming_is_refused(cuda):
    case = whole_case(cuda, 1500)
    layer, streaming = hybrid_of(case), hybrid_of(case, stream=True)

    def call():
        with pytest.raises(RuntimeError, match="stream is True, but in a CUDA graph it must be"):
            call_of(streaming, case)
        with pytest.raises(ValueError, match="workspace has 2 bytes"):
            call_of(layer, case, workspace=case.x.new_empty(1))
        return call_of(layer, case)

    assert torch.equal(captured(cuda, call)(), call_of(hybrid_of(case, stream=False), case))


def states_of_our_threads():
    tasks = (path.read_text().rpartition(") ") for path in Path("/proc/self/task").glob("*/stat"))
    return [fields[0] for name, _, fields in tasks if "(octomoe-" in name]


def test_idle_threads_sleep_and_wake(device):
    case = whole_case(device)
    layer = hybrid_of(case, threads=4)
    replay = captured(device, lambda: call_of(layer, case))
    for _ in range(2):
        change_inputs(case)
        assert_right(case, replay())
        wait_until(lambda: set(states_of_our_threads()) == {"S"})


def test_a_failure_on_the_host_is_an_error(monkeypatch, capfd):
    case = whole_case("cpu")
    layer = hybrid_of(case, [])
    replay = captured("cpu", lambda: call_of(layer, case))
    with monkeypatch.context() as patch:
        patch.setenv("OCTOMOE_CPU_ISA", "abacus")
        with pytest.raises(RuntimeError, match="the host has failed"):
            replay()
    assert 'failed in a CUDA graph: OCTOMOE_CPU_ISA is "abacus"' in capfd.readouterr().err
    assert_right(case, replay())


def test_an_eager_call_survives_a_failure_on_the_host(device, monkeypatch):
    case = whole_case(device)
    layer = hybrid_of(case, [])
    with monkeypatch.context() as patch:
        patch.setenv("OCTOMOE_CPU_ISA", "abacus")
        with pytest.raises(ValueError, match="OCTOMOE_CPU_ISA"):
            call_of(layer, case)
    change_inputs(case)
    assert_right(case, call_of(layer, case))


#: Its CUDA context does not outlive the failure.
FAILING = """
import os, signal, sys, torch
import test_hybrid_graphs as t
t.hybrid_module.PATIENCE_S = 0.2
case = t.whole_case("cuda")
layer = t.hybrid_of(case)
replay = t.captured("cuda", lambda: t.call_of(layer, case))
replay()
torch.cuda.synchronize()
torch.cuda._sleep(500_000_000)
if sys.argv[1] == "fails":
    os.environ["OCTOMOE_CPU_ISA"] = "abacus"
result = replay()
if sys.argv[1] == "stops":
    os.kill(os.getpid(), signal.SIGSTOP)
try:
    print(result.cpu())
except torch.AcceleratorError:
    print("CUDA error", flush=True)
    os._exit(0)
"""


@pytest.mark.parametrize("host", ["fails", "stops"])
@pytest.mark.usefixtures("cuda")
def test_a_replay_fails_without_its_host(host):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", FAILING, host]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as child:
        if host == "stops":
            assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])
            time.sleep(3)  # Several times its patience.
            child.send_signal(signal.SIGCONT)
        assert child.communicate()[0] == "CUDA error\n"
