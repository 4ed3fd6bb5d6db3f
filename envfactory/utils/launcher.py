"""Reads how torchrun, MPI or Slurm has divided this machine among the processes of a job."""

import os
import re

RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
PROCESS_COUNT_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)


def read_integer_variable(*names: str) -> int | None:
    """Return the non-negative integer that starts the first of `names` that has one. Slurm writes lists, as "8(x2)"."""
    for name in names:
        match = re.match(r"\d+", os.environ.get(name, "").strip())
        if match:
            return int(match[0])
    return None


def get_local_rank() -> int:
    """Return the index of this process among those of its job on this machine."""
    return read_integer_variable(*RANK_VARIABLES) or 0


def count_local_processes() -> int:
    """Return the number of the job's processes on this machine."""
    return read_integer_variable(*PROCESS_COUNT_VARIABLES) or 1
