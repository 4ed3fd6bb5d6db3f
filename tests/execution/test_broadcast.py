"""A step of all envs goes through shared memory, and gives the same results as an inline step."""

import contextlib
import os
import random
import select
import signal
import time

import numpy as np
import pytest
from gymnasium import spaces
from support import AUTORESET_MODES, assert_trees_equal, collect_rollout, run_script
from toys import Counter, Faulty

from envfactory import vectorized
from envfactory.execution import broadcast_memory, distributed, reply_poller
from envfactory.execution.packed_infos import PackedInfos
from envfactory.ipc import broadcast
from envfactory.ipc.child import ChildProcess
from envfactory.ipc.standalone.transport import Channel

RAISE_ACTION = 2
EXIT_ACTION = 3
SLEEP_ACTION = 4


class ActionEcho(Counter):
    """Returns its action and its previous action in the info."""

    action_space = spaces.Dict(force=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(3))
    previous_force = np.zeros(2)

    def step(self, action):
        info = {"force": action["force"], "gear": action["gear"], "previous": self.previous_force.astype(float)}
        self.previous_force = action["force"]
        return *super().step(0)[:4], info


class BoxActionEcho(Counter):
    action_space = spaces.Box(-1, 1, (2,))

    def step(self, action):
        return *super().step(0)[:4], {"action": action}


class ReplyTypeEnv(Counter):
    """The action selects an info that is empty, packed in one of two formats, pickled, or too large for its slot."""

    def step(self, action):
        large_array = np.full(broadcast_memory.REPLY_SLOT_BYTES, self.steps, np.uint8)
        infos = [{}, {"x": self.steps}, {"x": self.tag / 2, "y": True}, {"items": [1]}, {"large": large_array}]
        return *super().step(action)[:4], infos[action]


class KeyByActionEnv(Faulty):
    def step(self, action):
        return *super().step(0)[:4], {"abc"[action]: 1.0}


class ImageEnv(Faulty):
    """Observes a large image that is filled with the step count, and the tag of the episode."""

    observation_space = spaces.Dict(image=spaces.Box(0, 255, (500, 500), np.uint8), tag=spaces.Discrete(10**9))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        outcome = super().step(action)[1:]
        return self._observe(), *outcome

    def _observe(self):
        return {"image": np.full((500, 500), self.steps, np.uint8), "tag": self.tag}


@pytest.fixture
def sent_messages(monkeypatch):
    """Return the list of all messages that the main process sends through a pipe."""
    messages = []
    send_message = ChildProcess.send_message

    def record_message(process, data):
        messages.append(data)
        send_message(process, data)

    monkeypatch.setattr(ChildProcess, "send_message", record_message)
    return messages


@pytest.mark.parametrize("options", [{}, {"on_crash": "restart"}])
def test_steps_of_all_envs_send_no_message(options, sent_messages, monkeypatch):
    monkeypatch.setattr(reply_poller, "POLL_INTERVAL_SECONDS", 30)
    with vectorized(Counter, 0, 5, num_workers=3, **options) as envs:
        envs.reset()
        sent_messages.clear()
        for step_index in range(10):
            assert envs.step([1] * 5)[4]["_began" if step_index % 3 == 2 else "_n"].all()
        envs.step_async([0, 1, 2, 3, 4])
        assert envs.step_wait(timeout=30)[0][:, 1].tolist() == [0, 1, 2, 3, 4]
        assert not sent_messages


def test_large_state_is_not_sent_to_each_worker(sent_messages):
    table = np.arange(1_000_000)

    def make_env():
        return Faulty(length=int(table[-1]))

    with vectorized(make_env, 0, 2, num_workers=2, on_crash="restart") as envs:
        envs.reset()
        envs.step([EXIT_ACTION, 0])
        assert list(envs.get_attr("length")) == [999_999] * 2
    assert sum(map(len, sent_messages)) < table.nbytes / 20


def test_workers_step_without_eventfd(monkeypatch):
    with vectorized(Counter, 0, 3, backend="inline") as envs:
        expected = collect_rollout(envs, 10)
    monkeypatch.setattr(broadcast, "IS_SUPPORTED", False)
    with vectorized(Counter, 0, 3, num_workers=2) as envs:
        assert_trees_equal(collect_rollout(envs, 10), expected)


@pytest.mark.parametrize("env", [ActionEcho, BoxActionEcho])
def test_actions_keep_their_dtype_and_are_not_overwritten(env):
    def collect_steps(**options):
        rng = np.random.default_rng(0)
        with vectorized(env, 0, 3, env_specific_kwargs={"length": 1000}, **options) as envs:
            results = [envs.reset()]
            for dtype in rng.choice([np.float16, np.float32, np.float64], 40):
                force = rng.uniform(-1, 1, (3, 2)).astype(dtype)
                results.append(envs.step({"force": force, "gear": [0, 1, 2]} if env is ActionEcho else force))
        return results

    assert_trees_equal(collect_steps(num_workers=2), collect_steps(backend="inline"))


@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_every_mix_of_replies_equals_inline_results(mode):
    rollouts = []
    for options in ({"backend": "inline"}, {"num_workers": 3}):
        with vectorized(ReplyTypeEnv, 0, 4, autoreset_mode=mode, **options) as envs:
            rollouts.append(collect_rollout(envs, 25))
    assert_trees_equal(*rollouts)


def test_equal_sized_infos_keep_their_keys():
    with vectorized(KeyByActionEnv, 0, 2, num_workers=2) as envs:
        envs.reset()
        for actions in ([0, 0], [1, 1], [0, 1], [0, 0], [2, 2]):
            info = envs.step(actions)[4]
            assert {key: info[f"_{key}"].tolist() for key in "abc" if key in info} == {
                "abc"[action]: [other == action for other in actions] for action in actions
            }


def test_equal_replies_share_no_objects():
    with vectorized(ReplyTypeEnv, 0, 2, num_workers=2) as envs:
        envs.reset()
        first_items, second_items = envs.step([3, 3])[4]["items"]
        assert first_items == second_items
        assert first_items is not second_items


def test_random_mix_of_calls_returns_no_stale_result(monkeypatch):
    """A poll interval below the duration of some steps makes those steps continue through the pipes."""
    monkeypatch.setattr(reply_poller, "POLL_INTERVAL_SECONDS", 0.002)
    rng = random.Random(0)
    step_counts = np.zeros(3, int)
    with vectorized(Faulty, 0, 3, env_specific_kwargs={"pause": 0.004}, num_workers=3) as envs:
        envs.reset()
        for _ in range(400):
            actions = np.array(rng.choices([0, 1, SLEEP_ACTION], [5, 5, 1], k=3))
            call = rng.choice(["step", "step", "async", "recv", "subset"])
            if call == "recv":
                envs.send(actions)
                results = [envs.recv(1) for _ in range(3)]
                results = [(result[4]["env_id"], result) for result in results]
            elif call == "subset":
                results = [([0, 2], envs.step(actions[[0, 2]], env_ids=[0, 2]))]
            elif call == "async":
                envs.step_async(actions)
                results = [([0, 1, 2], envs.step_wait(timeout=30))]
            else:
                results = [([0, 1, 2], envs.step(actions))]
            for env_ids, (obs, _, _, _, info) in results:
                step_counts[env_ids] += 1
                assert obs[:, 0].tolist() == info["n"].tolist() == step_counts[env_ids].tolist()
                assert obs[:, 1].tolist() == actions[env_ids].tolist()


def test_step_wait_without_delay_returns_a_finished_step():
    with vectorized(Counter, 0, 2, num_workers=2) as envs:
        envs.reset()
        envs.step_async([1, 2])
        time.sleep(1)
        assert envs.step_wait(timeout=0)[0][:, 1].tolist() == [1, 2]


@pytest.mark.parametrize("action", [RAISE_ACTION, EXIT_ACTION])
def test_restarted_worker_takes_part_in_later_broadcasts(action, sent_messages):
    with vectorized(Faulty, 0, 3, num_workers=3, on_crash="restart") as envs:
        envs.reset()
        envs.step([1, 1, 1])
        obs, _, _, truncated, _ = envs.step([1, action, 1])
        assert (obs[:, 0].tolist(), truncated.tolist()) == ([2, 0, 2], [False, True, False])
        sent_messages.clear()
        for step_count in range(1, 30):
            assert envs.step([1, 1, 1])[0][:, 0].tolist() == [step_count + 2, step_count, step_count + 2]
        assert len(sent_messages) < 29  # On a loaded machine, a slow step sends one message to each worker.


def test_stopped_worker_serves_the_broadcast_before_the_request_for_its_reply():
    with vectorized(Faulty, 0, 2, num_workers=2) as envs:
        envs.reset()
        process_id = envs.call("pid")[0]
        envs.step([0, 0])
        os.kill(process_id, signal.SIGSTOP)
        envs.send([1, 1])
        assert envs.recv(1)[4]["env_id"].tolist() == [1]
        os.kill(process_id, signal.SIGCONT)
        assert envs.recv(1)[4]["n"].tolist() == [2]
        assert envs.step([0, 0])[4]["n"].tolist() == [3, 3]


@pytest.mark.parametrize("is_message_buffered", [False, True])
def test_broadcast_is_served_before_a_later_message_that_is_seen_first(monkeypatch, is_message_buffered):
    """The kernel can take its list of ready descriptors before the broadcast, and check them after the message."""
    create_epoll = select.epoll

    class DelayedEpoll:
        def __init__(self):
            self._epoll = create_epoll()
            self.register = self._epoll.register

        def poll(self, timeout, *arguments):
            return self._epoll.poll(0, *arguments) if timeout == 0 else [(channel.fileno(), select.EPOLLIN)]

    with (
        contextlib.closing(broadcast.Broadcaster(1, spins=False)) as broadcaster,
        contextlib.closing(Channel(*os.pipe())) as channel,
    ):
        monkeypatch.setattr(select, "epoll", DelayedEpoll)
        listener = broadcast.BroadcastListener(broadcaster.descriptors, channel)
        channel.send(b"earlier request")
        if not is_message_buffered:
            channel.receive()
        broadcaster.wake_workers()
        channel.send(b"later request")
        if is_message_buffered:
            channel.receive()
        served_steps = []
        listener.serve_until_message(lambda: served_steps.append(1))
        assert served_steps == [1]
        assert broadcaster.wait_until_finished(0)


def test_large_observations_never_change_while_the_user_keeps_any_view():
    rng = random.Random(0)
    make_views = [lambda image: image, lambda image: image[1:, ::7].T[3], memoryview]
    kept_views = {}
    shared_count = 0
    with vectorized(ImageEnv, 0, 3, num_workers=2) as envs:
        tags = envs.reset()[0]["tag"]
        for step_count in range(1, 120):
            obs = envs.step([0, 0, 0])[0]
            shared_count += not obs["image"].flags.owndata
            assert_trees_equal(obs["tag"], tags)
            kept_views[step_count] = rng.choice(make_views)(obs["image"])
            del obs
            kept_views = {count: view for count, view in kept_views.items() if rng.random() < 0.7}
            assert all((np.asarray(view) == count).all() for count, view in kept_views.items())
    assert all((np.asarray(view) == count).all() for count, view in kept_views.items())
    assert 10 < shared_count < 119


def test_changing_a_large_observation_does_not_affect_a_masked_reset_or_a_restart():
    with vectorized(ImageEnv, 0, 3, num_workers=3, on_crash="restart") as envs:
        envs.reset()
        envs.step([0, 0, 0])[0]["image"][:] = 99
        obs, _ = envs.reset(options={"reset_mask": np.array([True, False, False])})
        assert obs["image"].max(axis=(1, 2)).tolist() == [0, 1, 1]
        obs, _, _, _, info = envs.step([0, RAISE_ACTION, 0])
        assert obs["image"].max(axis=(1, 2)).tolist() == [1, 0, 2]
        assert info["final_obs"][1]["image"].max() == 1


def test_large_observations_include_the_shard_of_the_main_process(monkeypatch):
    monkeypatch.setattr(distributed, "MIN_OBSERVATION_BYTES", 0)
    results = []
    for options in ({"backend": "inline"}, {"num_workers": 2}):
        with vectorized("Gym_Taxi-v4", 0, 5, **options) as envs:
            envs.reset()
            results.append([envs.step([action] * 5)[0].tolist() for action in range(6)])
    assert results[0] == results[1]


def test_large_observation_does_not_change_in_a_forked_process(tmp_path):
    code = """
        import os, warnings, gymnasium, numpy as np, envfactory, toys
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        class LargeCounter(toys.Counter):
            observation_space = gymnasium.spaces.Box(0, 1e9, (300_000,), np.float64)
            def reset(self, **arguments):
                return np.tile(super().reset(**arguments)[0], 100_000), {}
            def step(self, action):
                obs, *outcome = super().step(action)
                return np.tile(obs, 100_000), *outcome
        with envfactory.vectorized(LargeCounter, backend="process") as envs:
            envs.reset()
            obs = envs.step([0])[0]
            reader, writer = os.pipe()
            if os.fork() == 0:
                os.read(reader, 1)
                os._exit(int(obs[0, 0]))
            del obs
            envs.step([0])
            os.write(writer, b"1")
            print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_script(tmp_path, code) == "1\n"


def test_packed_columns_keep_values_dtypes_and_shapes():
    rng = np.random.default_rng(0)
    dtypes = [bool, np.int8, np.uint64, np.float16, np.float32, np.float64, ">f4"]
    shapes = [(), (), (1,), (3,), (2, 3)]
    for _ in range(200):
        columns = {
            key: rng.integers(0, 100, (5, *shapes[rng.integers(len(shapes))])).astype(dtypes[rng.integers(len(dtypes))])
            for key in ["a", "b", 7][: rng.integers(1, 4)]
        }
        first = PackedInfos.pack({key: column[:2] for key, column in columns.items()})
        second = PackedInfos.pack({key: column[2:] for key, column in columns.items()})
        assert_trees_equal(first.concatenate(second).unpack(), columns)


@pytest.mark.parametrize("column", [np.array(["a"]), np.array([None]), np.zeros((1, 0)), np.zeros((1, 999)), {}])
def test_other_columns_are_not_packed(column):
    assert PackedInfos.pack({"a": np.zeros(1), "b": column}) is None
