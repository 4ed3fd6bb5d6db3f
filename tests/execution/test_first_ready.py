"""First-ready stepping with `send` and `recv`."""

import numpy as np
import pytest
from process_support import get_descendants
from support import AUTORESET_MODES, assert_trees_equal, skip_if_missing
from toys import Faulty

from envfactory import vectorized
from envfactory.utils import system


def test_fast_shards_continue_while_slow_shard_steps():
    with vectorized(Faulty, 0, 4, env_specific_kwargs={"pause": 2}, num_workers=2) as envs:
        envs.reset()
        envs.send([4, 0, 0, 0])
        for step in range(1, 4):
            obs, *_, info = envs.recv(1)
            assert info["env_id"].tolist() == [2, 3]
            assert obs[:, 0].tolist() == [step, step]
            envs.send([0, 0], info["env_id"])
        with pytest.raises(ValueError, match="still stepping"):
            envs.send([0], [1])
        with pytest.raises(ValueError, match="4 envs stepping"):
            envs.recv(5)
        assert envs.recv()[0][:, 0].tolist() == [1, 1, 4, 4]
        with pytest.raises(ValueError, match="send"):
            envs.recv()


@pytest.mark.parametrize(
    ("env_id", "backend_options", "mode"),
    [
        ("FrozenLake-v1", {"num_workers": 3}, AUTORESET_MODES[0]),
        ("CartPole-v1", {"backend": "process", "num_workers": 3}, AUTORESET_MODES[1]),
        ("CartPole-v1", {"batch_size": 2}, AUTORESET_MODES[0]),
        pytest.param(
            "Envpool_CartPole-v1",
            {"backend": "process", "num_workers": 3},
            AUTORESET_MODES[0],
            marks=skip_if_missing("envpool"),
        ),
        *(
            pytest.param("Envpool_CartPole-v1", {"batch_size": 2}, mode, marks=skip_if_missing("envpool"))
            for mode in AUTORESET_MODES[:2]
        ),
        pytest.param("Atari_Breakout", {"batch_size": 2}, AUTORESET_MODES[0], marks=skip_if_missing("envpool")),
    ],
)
def test_no_env_starves_and_rollouts_equal_synchronous_stepping(env_id, backend_options, mode):
    options = {"frame_stack": 2, "autoreset_mode": mode}
    histories = [[] for _ in range(6)]
    with vectorized(env_id, 0, 6, **backend_options, **options) as envs:
        envs.reset()
        ids = np.arange(6)
        recv_count = 0
        while min(map(len, histories)) < 40:
            envs.send(ids % 2, ids)
            obs, reward, terminated, _, info = envs.recv(None if "batch_size" in backend_options else 2)
            ids = info["env_id"]
            recv_count += 1
            assert len(ids) == 2
            assert recv_count < 100_000
            for row, env_index in enumerate(ids):
                histories[env_index].append((obs[row], reward[row], terminated[row]))
    with vectorized(env_id, 0, 6, backend="inline", **options) as envs:
        envs.reset()
        for step in range(40):
            result = envs.step(np.arange(6) % 2)
            assert_trees_equal([history[step] for history in histories], list(zip(*result[:3], strict=True)))


@skip_if_missing("envpool")
def test_inline_pools_step_in_order_and_allow_reset_or_close_during_step():
    other_processes = get_descendants()
    with vectorized("Mujoco_Hopper", 0, 4, batch_size=2) as envs, vectorized("Mujoco_Hopper", 0, 4) as synchronous_envs:
        assert get_descendants() <= other_processes
        for vector_env in (envs, synchronous_envs):
            vector_env.reset()
            vector_env.send(np.ones((4, 3)))
        assert envs.recv()[4]["env_id"].tolist() == [0, 1]
        assert_trees_equal(envs.reset()[0], synchronous_envs.reset()[0])
        for vector_env in (envs, synchronous_envs):
            vector_env.send(np.ones((4, 3)))
        assert_trees_equal(envs.reset()[0], synchronous_envs.reset()[0])
        assert_trees_equal(envs.step(np.ones((4, 3))), synchronous_envs.step(np.ones((4, 3))))
        envs.send(np.ones((4, 3)))


@pytest.mark.parametrize("batch_size", [0, 3, 1.5])
def test_invalid_batch_size_is_rejected(batch_size):
    with pytest.raises((TypeError, ValueError), match="batch_size"):
        vectorized(Faulty, 0, 2, batch_size=batch_size)


@skip_if_missing("envpool")
@pytest.mark.parametrize(("core_count", "expected_pool_count"), [(2, 1), (4, 2), (16, 4)])
def test_as_many_inline_pools_start_as_fit_the_cores(core_count, expected_pool_count, monkeypatch):
    from envfactory.simulators.envpool.private import NativePool

    monkeypatch.setattr(system, "count_usable_cores", lambda: core_count)
    started_pools = []
    send = NativePool.send

    def record_send(pool, *arguments):
        started_pools.append(pool)
        send(pool, *arguments)

    monkeypatch.setattr(NativePool, "send", record_send)
    with vectorized("Mujoco_Swimmer-v5", 0, 8, batch_size=2) as envs:
        envs.reset()
        envs.send(envs.action_space.sample())
        assert len(started_pools) == expected_pool_count
        assert [envs.recv()[4]["env_id"].tolist() for _ in range(4)] == [[0, 1], [2, 3], [4, 5], [6, 7]]
