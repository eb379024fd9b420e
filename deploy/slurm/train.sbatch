#!/bin/bash
# sbatch --nodes 4 deploy/slurm/train.sbatch [reknit's flags] train.py [its arguments]
#SBATCH --job-name=reknit
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# The job outlives a node that fails. Two minutes before its time is up, it saves and is requeued.
#SBATCH --no-kill
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# This script runs on the job's first node, which hosts the store.
endpoint="$(hostname):$((20000 + SLURM_JOB_ID % 10000))"
events="events-$SLURM_JOB_ID-$SLURMD_NODENAME.jsonl"
REKNIT_SECRET=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export REKNIT_SECRET

# The value of a field in each `ended` event of this job.
ended() {
  grep -s '"event":"ended"' "$events" | grep -o "\"$1\":[0-9][0-9]*" | cut -d: -f2
}

ends_before=$(ended exit_code | wc -l) saved_before=$(ended step_on_disk | tail -n1) is_out_of_time=
trap 'is_out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# Slurm signals the nodes itself, and would kill them all if this script ended.
trap 'is_out_of_time=; echo "reknit: Slurm leaves only its KillWait to save; scancel --signal=TERM has no limit" >&2' TERM

# srun answers SIGTERM by killing its tasks, so it must not be this script's child or in its group.
# The innermost shell fills in each node's own name. Flags that come later outrank these.
exec 3>&1 4< <(
  setsid --fork bash -c '"$@" >&3; echo $?' detached \
    srun --ntasks-per-node=1 --cpu-bind=none --no-kill --kill-on-bad-exit=0 --wait=0 --export=ALL \
    bash -c 'exec reknit run --node-name "$SLURMD_NODENAME" --events "events-$SLURM_JOB_ID-$SLURMD_NODENAME.jsonl" "$@"' reknit \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node auto --shutdown-timeout 100s \
    --rdzv-backend c10d --rdzv-endpoint "$endpoint" --rdzv-id "$SLURM_JOB_ID" "$@"
)
until read -r code <&4 || (($? < 128)); do :; done

# srun gives the worst code of any node, also of one that the job has outlived.
if (($(ended exit_code | wc -l) > ends_before)); then
  code=$(ended exit_code | tail -n1)
fi
if [[ $is_out_of_time && $code == 75 && ${REQUEUE-} != never ]]; then
  if [[ ${REQUEUE-} == always || $(ended step_on_disk | tail -n1) != "$saved_before" ]]; then
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "reknit: the job is not requeued, since $events shows no new checkpoint; give the Job a checkpoint_dir and leave --events out, or set REQUEUE=always" >&2
  fi
fi
exit "${code:-1}"
