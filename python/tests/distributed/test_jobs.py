"""Ranks of two jobs never join, and a failure is never lost when a world ends."""

import gc
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from ranks import assert_right, launch, on_threads, output_of

import tileweft
from tileweft._distributed.store_meeting import StoreMeeting

SUM = """
import sys, torch, tileweft
for _ in range(2):
    with tileweft.World.from_environment(device="cpu", heap_bytes=1 << 20, timeout=120) as world:
        print(tileweft.all_reduce(world, torch.tensor([float(sys.argv[1])])).item())
"""


def store_on_loopback(port=0):
    listener = socket.create_server(("127.0.0.1", port))
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def test_a_rank_that_an_earlier_torchrun_left_waiting_is_passed_by():
    store = store_on_loopback()
    port = store.port
    with socket.create_server(("127.0.0.1", 0)) as probe:
        variables = {
            "TILEWEFT_ROOT": f"127.0.0.1:{probe.getsockname()[1]}",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "TORCHELASTIC_RUN_ID": "none",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "WORLD_SIZE": "2",
            "LOCAL_WORLD_SIZE": "1",
        }

    def start(rank, term):
        environment = os.environ | variables | {"RANK": str(rank)}
        return subprocess.Popen([sys.executable, "-c", SUM, term], env=environment, stdout=subprocess.PIPE, text=True)

    with start(1, "100") as stale:
        try:
            store.wait(["tileweft/job"])
            del store
            store = store_on_loopback(port)
            ranks = [start(0, "1"), start(1, "2")]
            assert [output_of(rank).split() for rank in ranks] == [["3.0", "3.0"]] * 2
            assert stale.poll() is None
            assert store.check(["tileweft/job"])
        finally:
            stale.kill()


def test_variables_set_by_hand_need_a_name_or_a_store(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}.items():
        monkeypatch.setenv(name, value)
    options = {"device": "cpu", "heap_bytes": 1 << 20, "timeout": 60}
    with pytest.raises(ValueError, match="set TILEWEFT_JOB"):
        tileweft.World.from_environment(**options)

    def total(join):
        with join() as world:
            return tileweft.all_reduce(world, torch.ones(1)).item()

    # A back end that moves nothing lets one process be initialised as a rank of two.
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=2)
    try:
        other = dist.ProcessGroup(dist.group.WORLD.get_group_store(), 1, 2)
        joins = (lambda: tileweft.World.from_environment(**options), lambda: tileweft.World(other, **options))
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(total, joins)) == [2, 2]
    finally:
        dist.destroy_process_group()


def test_a_second_claim_in_a_store_is_named_to_all():
    store = dist.HashStore()
    meetings = [StoreMeeting(dist.ProcessGroup(store, rank, 3), 60) for rank in (0, 1, 1)]

    def meet(number):
        with pytest.raises(RuntimeError, match="two processes are rank 1"):
            meetings[number](bytes([number]))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(meet, range(3)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_act_as_its_parents_rank():
    with tileweft.World.from_environment(device="cpu", heap_bytes=1 << 20) as world:

        def use():
            with pytest.raises(RuntimeError, match="forked child"), world:
                world.check()

        child = multiprocessing.get_context("fork").Process(target=use)
        child.start()
        child.join()
        assert child.exitcode == 0
        tileweft.barrier(world)


def after_a_peer_fails(action):
    """Runs `action` on a world that has failed without this rank's knowing."""
    failed = threading.Barrier(2, timeout=60)

    def body(world):
        if world.rank == 1:
            world.abandon()
        failed.wait()
        if world.rank == 0:
            action(world)

    on_threads(2, body)


@pytest.mark.parametrize("action", [lambda world: None, tileweft.World.close, lambda world: sys.exit(0)])
def test_closing_a_failed_world_raises(action):
    with pytest.raises(RuntimeError, match="rank 1 has left"):
        after_a_peer_fails(action)


def test_a_failure_that_was_caught_is_not_raised_again(capfd):
    def catch(world):
        with pytest.raises(RuntimeError, match="rank 1 has left"):
            tileweft.barrier(world)

    after_a_peer_fails(catch)
    assert capfd.readouterr().err == ""


def test_closing_does_not_hide_another_error():
    with pytest.raises(ZeroDivisionError) as caught:
        after_a_peer_fails(lambda world: 1 / 0)
    if sys.version_info >= (3, 11):
        assert "rank 1 has left" in caught.value.__notes__[0]


def test_a_failed_world_that_is_collected_says_so(capfd):
    name = f"collected {os.getpid()}"
    with ThreadPoolExecutor(2) as pool:
        worlds = list(pool.map(lambda rank: tileweft.World.meet(name, rank, 2, device="cpu", heap_bytes=0), range(2)))
    worlds[1].abandon()
    del worlds
    gc.collect()
    (line,) = capfd.readouterr().err.splitlines()
    assert "rank 0 dropped a world that had failed" in line
    assert "rank 1 has left" in line


def test_a_failed_world_that_is_left_open_at_exit_says_so():
    program = """
import ctypes, multiprocessing, os, tileweft
from concurrent.futures import ThreadPoolExecutor
def leak():
    def join(rank):
        return tileweft.World.meet(f"leaked {os.getpid()}", rank, 2, device="cpu", heap_bytes=0)
    with ThreadPoolExecutor(2) as pool:
        worlds = list(pool.map(join, range(2)))
    worlds[1].abandon()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(worlds))
child = multiprocessing.get_context("fork").Process(target=leak)
child.start()
child.join()
leak()
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True, timeout=200)
    assert ended.stderr.count("rank 0 dropped a world that had failed") == 2


def test_a_last_call_that_fails_on_any_stream_is_reported(gpu):
    assert_right(launch("torchrun", 2, "rank_program.py", "deserted", gpu), 2)
