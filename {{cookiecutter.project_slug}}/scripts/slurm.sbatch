#!/usr/bin/env bash
{%- set gpus = cookiecutter.gpus_per_node | int %}
{%- set task_per_gpu = gpus > 0 and cookiecutter.parallel != "dp" %}
#SBATCH --job-name={{ cookiecutter.project_slug }}
#SBATCH --nodes={{ cookiecutter.nodes }}
#SBATCH --ntasks-per-node={{ gpus if task_per_gpu else 1 }}
{%- if gpus %}
#SBATCH --gpus-per-node={{ gpus }}
{%- endif %}
#SBATCH --cpus-per-task={{ cookiecutter.cpus_per_task }}
{%- if cookiecutter.slurm_mem not in ("", "none") %}
#SBATCH --mem={{ cookiecutter.slurm_mem }}
{%- endif %}
#SBATCH --time={{ cookiecutter.slurm_time }}
{%- if cookiecutter.slurm_partition %}
#SBATCH --partition={{ cookiecutter.slurm_partition }}
{%- endif %}
{%- if cookiecutter.slurm_account %}
#SBATCH --account={{ cookiecutter.slurm_account }}
{%- endif %}
#SBATCH --signal=USR1@{{ cookiecutter.slurm_time | warning_seconds }}
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Submit it from the project's folder. Flags after the script go to train.py.
#
#   sbatch scripts/slurm.sbatch --epochs 90
#   sbatch --nodes 2 --time 8:00:00 scripts/slurm.sbatch         sbatch's options win
{%- if cookiecutter.task != "minimal" %}
#   sbatch --array 0-4 scripts/slurm.sbatch --seed '{index}'
#   SWEEP=sweep.txt sbatch --array 0-2 scripts/slurm.sbatch      a line of flags for each index
{%- endif %}
#
# Near its time limit, and when it is preempted, the job saves and is requeued.

# sbatch passes on the variables of a job that it is called from, and srun would obey them.
unset "${!SLURM_CPU_BIND@}" "${!SLURM_MEM_@}" "${!SLURM_PTY_@}" "${!SLURM_TRES_@}"
unset "${!SLURM_GPUS_PER_@}" SLURM_GPUS SLURM_GPU_BIND SLURM_CPUS_PER_GPU SLURM_NTASKS_PER_GPU
unset RANK WORLD_SIZE MASTER_ADDR TORCHELASTIC_RUN_ID
{% if cookiecutter.env_setup.strip() %}
# A function, so that a sourced script does not take train.py's flags for its own.
# shellcheck disable=SC1090,SC1091
set_up_environment() {
    {{ cookiecutter.env_setup }}
    return
}
set_up_environment
{% else %}
# Load modules or activate an environment here.
{% endif %}
set -euo pipefail

fail() {
    echo "error: $1" >&2
    exit "${2:-2}"
}

# A field of this job, as `scontrol show job` has it now.
job_field() {
    SLURM_TIME_FORMAT=%s scontrol --oneliner show job "$SLURM_JOB_ID" |
        sed -n "/^JobId=$SLURM_JOB_ID /s/.* $1=\([^ ]*\).*/\1/p"
}

[[ -n ${SLURM_JOB_ID:-} ]] || fail "submit this script with sbatch."
python=${PYTHON:-$(command -v python || echo python3)}
index=$(job_field ArrayTaskId)
[[ -n $index ]] || unset "${!SLURM_ARRAY_@}"
id=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}

# Code and flags are frozen at the first start. Requeues and the rest of an array use that copy.
# SLURM uses ids again, so if an older job has taken the name, the time of submission is added.
snapshot=runs/snapshots/job_$id
if [[ $(job_field Restarts) == 0 ]]; then
    submitted=$(job_field SubmitTime)
    [[ ! -d $snapshot || -e $snapshot/submitted_$submitted ]] || snapshot+=_$submitted
else
    for newer in "$snapshot"_*; do [[ ! -d $newer ]] || snapshot=$newer; done
fi
if [[ ! -d $snapshot ]]; then
    [[ -f scripts/snapshot.py ]] || fail "submit from the project's folder, not from $PWD."
    "$python" scripts/snapshot.py "$snapshot" "$@"
fi
mapfile -d '' flags <"$snapshot/flags/${index:-0}"
run_dir=${flags[-1]} # snapshot.py ends them with --output_dir
resume_with="--output_dir $run_dir"
[[ -z $index ]] || resume_with="sbatch's --array $index and --output_dir ${run_dir%/*}"

# srun does not inherit --cpus-per-task.
layout=(--cpus-per-task "${SLURM_CPUS_PER_TASK:-1}")
{%- if cookiecutter.parallel != "dp" %}
# This looks for the line `--ntasks-per-node=N` above, so keep that in its form.
gpus=0 last_request='.*gpu[^,]*[:=]([0-9]+)(,|$)'
if [[ $(job_field TresPerNode) =~ $last_request ]]; then gpus=${BASH_REMATCH[1]}; fi
if ((gpus > 0 && gpus != SLURM_NTASKS_PER_NODE)) &&
    grep -qx "#SBATCH --ntasks-per-node=$SLURM_NTASKS_PER_NODE" "$0"; then
    # sbatch got another --gpus-per-node or --gres alone: still one task a GPU, on the CPUs at hand.
    cpus=$((SLURM_NTASKS_PER_NODE * ${SLURM_CPUS_PER_TASK:-1} / gpus))
    ((cpus > 0)) || fail "$gpus GPUs a node need more CPUs. Add --ntasks-per-node=$gpus."
    layout=(--ntasks-per-node "$gpus" --ntasks $((gpus * SLURM_JOB_NUM_NODES)))
    layout+=(--cpus-per-task "$cpus")
fi
{%- endif %}

# train.py leaves this file once it has saved on USR1. srun's status cannot tell, because the
# first task that exits gets the others killed.
export REQUEUE_MARKER=$PWD/$snapshot/requeue_$SLURM_JOB_ID
rm -f "$REQUEUE_MARKER"
checkpoints() { echo "$run_dir"/checkpoints/step_*; }
before=$(checkpoints)

# With a trap, the shell waits while the tasks save.
terminated=false
trap 'terminated=true' TERM
trap : USR1
status=0
srun --export=ALL --kill-on-bad-exit "${layout[@]}" \
    "$python" "$snapshot/train.py" "${flags[@]}" || status=$?

# SLURM has ended the job itself: a preempted one is requeued, and a cancelled one stays so.
if $terminated || ((status == 0)); then exit "$status"; fi

# With a GraceTime only the tasks hear of a preemption, and a job that then exits would be over.
if [[ $(job_field PreemptTime) != [0-9]* ]]; then
    # 138 is a USR1 that came before Python could handle it.
    [[ -e $REQUEUE_MARKER || $status == 138 ]] ||
        fail "the job failed. To resume it, submit it again with $resume_with." "$status"
    idle_starts=$snapshot/idle_starts_$SLURM_JOB_ID
    if [[ $(checkpoints) == "$before" ]]; then echo >>"$idle_starts"; else : >"$idle_starts"; fi
    (($(wc -l <"$idle_starts") < 2)) || fail "two starts in a row made no step. Raise --time." 1
fi

# The plain id of an array's last index would stand for all of them.
job=$id${index:+_$index}
echo "Requeueing job $job, which will go on by itself."
scontrol requeue "$job"
