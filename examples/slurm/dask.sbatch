#!/bin/sh
# sbatch -N 8 dask.sbatch [OPTIONS OF covey run]
#SBATCH --exclusive
#SBATCH --ntasks-per-node=1
#SBATCH --no-kill

# The nodes must share this folder. With --no-kill, the run outlives any node but the first.
cluster=$PWD/cluster-$SLURM_JOB_ID
covey scheduler --dir "$cluster" --host 0.0.0.0 &
scheduler=$!
until [ -e "$cluster/join.json" ]; do kill -0 $scheduler || exit 3; sleep 1; done
srun --no-kill --cpu-bind=none covey worker "$cluster/join.json" &

covey run --on "$cluster/join.json" "$@"
status=$?
kill $scheduler
wait
rm -r "$cluster"
exit $status
