"""The validation of `engine` and `device`."""

import pytest
from toys import Counter

from envfactory import call_to_run, vectorized
from envfactory.config.validation import check_device


def test_mujoco_is_the_default_engine_and_shares_its_checkpoints():
    with vectorized(Counter, 0) as envs:
        obs, _ = envs.reset()
        data = envs.checkpoint()
    with vectorized(Counter, 0, engine="MuJoCo") as envs:
        assert envs.options.engine is None
        assert envs.restore(data)[0].tolist() == obs.tolist()


@pytest.mark.parametrize(
    ("device", "expected"), [("cuda", "cuda"), ("CUDA:01", "cuda:1"), (0, "cuda:0"), ("cpu", "cpu"), ("cpu:0", "cpu")]
)
def test_device_is_normalized(device, expected):
    assert check_device("device", device) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "mjx"}, "engine must be 'mujoco' or 'warp'"),
        ({"device": "cpu"}, "applies only with engine='warp'.*to_torch"),
        ({"engine": "warp", "device": "mps"}, "device must be 'cuda'"),
        ({"engine": "warp", "device": True}, "device must be 'cuda'"),
        ({"engine": "warp", "device": -1}, "device must be at least 0"),
    ],
)
def test_errors_name_the_cause(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        vectorized(Counter, **options)


def test_single_env_takes_no_engine():
    with pytest.raises(TypeError, match="Only vectorized"):
        call_to_run(Counter, engine="warp")
