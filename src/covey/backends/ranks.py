"""The variables by which a launcher, such as mpiexec or srun, tells a process its rank.

A task that inherits them takes itself for that rank, and hangs or aborts in MPI_Init.
"""

import contextlib
import os
import re
from collections.abc import Iterator

_OF_THE_LAUNCHER = re.compile(
    r"PMI_.*|PMIX_.*|MPI_LOCAL(RANKID|NRANKS)|HYDI_CONTROL_FD|MPIR_CVAR_CH3_INTERFACE_HOSTNAME|PRTE_.*"
    r"|GFORTRAN_UNBUFFERED_PRECONNECTED"
    r"|OMPI_(?!MCA_|ALLOW_RUN_AS_ROOT|CC$|CXX$|FC$).*|OMPI_MCA_(orte_|ess|pmix|initial_wdir|shmem_RUNTIME).*"
    r"|SLURM_(PROCID|LOCALID|NODEID|NTASKS|NPROCS|GTIDS|TASK_PID|STEP_.*|STEPID|PMIX_.*)"
)


def is_rank_variable(name: str) -> bool:
    return bool(_OF_THE_LAUNCHER.fullmatch(name))


@contextlib.contextmanager
def without_rank_variables() -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if is_rank_variable(name)}
    try:
        yield
    finally:
        os.environ.update(hidden)
