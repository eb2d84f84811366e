#!/bin/sh
# sbatch -N 8 mpi.sbatch [OPTIONS OF covey run]
#SBATCH --exclusive
#SBATCH --ntasks-per-node=2
#SBATCH --signal=TERM@60

# Each rank but the first offers its share of its node. A minute before the time limit, TERM ends the run with reports.
exec srun --mpi=pmi2 --cpu-bind=none covey run --on mpi "$@"
