"""One call for a fast, correct Gymnasium vector env over many simulators."""

from envfactory import adapters, randomization, testing, transforms
from envfactory.config.sensors import DEFAULT_SENSOR_NAME
from envfactory.core.batch import Batch, Start, Step
from envfactory.core.errors import EnvError
from envfactory.core.sensors import Sensor
from envfactory.factory import call_to_run, train_test, vectorized
from envfactory.registry import list_scenarios, register
from envfactory.simulator import Simulator
from envfactory.tasks.mujoco_task import MujocoTask
from envfactory.vector.evaluation import evaluate
from envfactory.vector.evaluation_result import Evaluation
from envfactory.vector_env_factory import from_vector_env

__all__ = [
    "DEFAULT_SENSOR_NAME",
    "Batch",
    "EnvError",
    "Evaluation",
    "MujocoTask",
    "Sensor",
    "Simulator",
    "Start",
    "Step",
    "adapters",
    "call_to_run",
    "evaluate",
    "from_vector_env",
    "list_scenarios",
    "randomization",
    "register",
    "testing",
    "train_test",
    "transforms",
    "vectorized",
]
