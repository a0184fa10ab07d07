"""What the CPU back end promises about its process. Each test has a fresh one."""

import ctypes
import dataclasses
import multiprocessing
import os
import resource
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import octomoe as om
from cases import assert_right, make_case
from conftest import Backend


def in_a_new_process(function):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function).result(timeout=120)


def page_faults_of_warm_calls():
    case = make_case(Backend("cpu", "auto"), tokens=4096, hidden=2048, intermediate=64)
    inputs, out = (case.x, case.ids, case.weights), torch.zeros_like(case.x)
    faults = []
    for _ in range(8):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        case.experts(*inputs, out=out)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return faults


def test_a_warm_call_faults_in_no_pages():
    # Tasks go to whichever thread is free, so some pages are first touched a few calls late.
    assert min(in_a_new_process(page_faults_of_warm_calls)) == 0


def threads_before_and_after_a_call():
    torch.set_num_threads(5)
    case = make_case(Backend("cpu", "auto"), tokens=40)
    torch.ones(1 << 22).exp_()
    before = sorted(Path("/proc/self/task").iterdir())
    case.run()
    return before, sorted(Path("/proc/self/task").iterdir())


def test_the_threads_are_pytorchs_own():
    before, after = in_a_new_process(threads_before_and_after_a_call)
    assert before == after


def run_with_many_threads_on_one_core():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    case = make_case(Backend("cpu", "auto"), tokens=40, experts=8, top_k=4)
    expected = case.run()
    torch.set_num_threads(32)
    return all(torch.equal(case.run(), expected) for _ in range(5))


def test_threads_may_outnumber_cores():
    assert in_a_new_process(run_with_many_threads_on_one_core)


def run_with_a_small_signal_stack():
    stack = ctypes.create_string_buffer(6144)
    description = (ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack))
    assert ctypes.CDLL(None).sigaltstack(description, None) == 0
    assert_right(make_case(Backend("cpu", "auto"), tokens=40))


def test_a_process_that_linux_refuses_amx_still_runs():
    """It refuses when a signal stack has no room for the tiles."""
    in_a_new_process(run_with_a_small_signal_stack)


def run_on_a_small_stack():
    case = make_case(Backend("cpu", "auto"), tokens=300)
    router, logits = om.Router(2), torch.randn(300, 4096)

    def run():
        ids, weights = router(logits)
        batches = [(case.x[:n], ids[:n] % 4, weights[:n]) for n in (1, 20, 300)]
        return torch.cat([case.experts(*batch) for batch in batches])

    expected = run()
    threading.stack_size(64 << 10)
    with ThreadPoolExecutor(1) as pool:
        return torch.equal(pool.submit(run).result(), expected)


def test_a_thread_may_have_a_small_stack():
    assert in_a_new_process(run_on_a_small_stack)


def interrupt_a_long_call():
    """A signal is pending at every moment, and raises once the first row has been written."""
    case = make_case(Backend("cpu", "auto"), tokens=4096, experts=64, top_k=64, hidden=32)
    out = torch.full_like(case.x, torch.nan)

    def interrupt(*_):
        if not out[0].isnan().any():
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    with pytest.raises(KeyboardInterrupt):
        case.run(out=out)
    assert out[-1].isnan().all()
    assert_right(
        dataclasses.replace(case, x=case.x[:2], ids=case.ids[:2], weights=case.weights[:2])
    )


def test_an_interrupt_ends_a_long_call_between_its_chunks():
    in_a_new_process(interrupt_a_long_call)
