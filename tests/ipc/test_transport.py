"""Starting, interrupting and closing subprocesses."""

import contextlib
import gc
import os
import resource

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from process_support import get_descendants, have_exited
from support import wait_until

import envfactory
from envfactory.ipc.child import WorkerError
from envfactory.ipc.helper_process import HelperProcess
from envfactory.ipc.standalone.transport import Channel


class Service:
    def repeat_byte(self, count):
        return b"x" * count

    def block_forever(self):
        os.read(os.pipe()[0], 1)

    def close(self):
        pass


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.binary() | st.integers(16_360, 16_400).map(bytes), max_size=3))
def test_channel_separates_consecutive_messages(messages):
    with contextlib.closing(Channel(*os.pipe())) as channel:
        for message in messages:
            channel.send(message)
        for message in messages:
            assert channel.wait_until_readable(0)
            assert channel.receive() == message
        assert not channel.wait_until_readable(0)


def test_discard_reply_recovers_from_partly_read_reply():
    with contextlib.closing(HelperProcess(Service)) as helper:
        helper.send("repeat_byte", [1_000_000])
        assert helper.wait_until_ready(60)
        assert 0 < len(helper.channel.read_available_bytes()) < 1_000_000
        assert helper.discard_reply(60)
        assert helper.call("repeat_byte", [3]) == b"xxx"


def test_helper_process_reports_errors_and_leaves_no_process():
    other_processes = get_descendants()
    with contextlib.closing(HelperProcess(Service)) as helper:
        with pytest.raises(WorkerError, match="TypeError"):
            helper.call("repeat_byte", [None])
        with pytest.raises(WorkerError, match="has not answered"):
            helper.call("block_forever", timeout=0.01)
        assert not helper.discard_reply(0.01)
        processes = get_descendants() - other_processes
    assert len(processes) == 2
    wait_until(lambda: have_exited(processes), 30)


def test_failed_worker_start_closes_file_descriptors():
    envfactory.vectorized("CartPole-v1", backend="process").close()  # Completes the lazy imports.
    gc.collect()
    descriptor_count = len(os.listdir("/dev/fd"))
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    failure_count = 0
    for limit in range(descriptor_count, descriptor_count + 8):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
        try:
            envfactory.vectorized("CartPole-v1", backend="process").close()
        except OSError:
            failure_count += 1
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    gc.collect()
    assert failure_count > 0
    assert len(os.listdir("/dev/fd")) == descriptor_count
