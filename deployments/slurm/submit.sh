#!/usr/bin/env bash
# Submit a recipe to Slurm as three jobs, each of which starts when the one before it has ended:
#
#   1. an array that runs the CPU stages, with one task for each shard of the corpus;
#   2. an array that runs the models, with one GPU for each task;
#   3. one job that computes whatever a failed task left out, publishes and exports.
#
# Usage, from a shell in which `audiotok` runs:  deployments/slurm/submit.sh RECIPE SHARDS
#
# CPU_OPTIONS and GPU_OPTIONS replace the options for sbatch below. Give your partition or account there.
set -euo pipefail

read -r -a cpu_options <<<"${CPU_OPTIONS:---cpus-per-task=16 --mem=32G --time=8:00:00}"
read -r -a gpu_options <<<"${GPU_OPTIONS:---gpus=1 --cpus-per-task=8 --mem=32G --time=8:00:00}"

if [[ $# != 2 || ! $2 =~ ^[1-9][0-9]{0,5}$ ]]; then
  echo "Usage: $0 RECIPE SHARDS, where SHARDS is a number such as 8." >&2
  exit 2
fi
recipe=$1
shards=$2
if [[ $recipe != s3://* ]]; then
  recipe=$(realpath --canonicalize-existing -- "$recipe")
fi
job_script="$(dirname -- "${BASH_SOURCE[0]}")/job.sbatch"
array="--array=0-$((shards - 1))"

# Submit a job and print its id, without the cluster's name that may follow it.
submit() {
  sbatch --parsable "$@" | cut --delimiter=';' --fields=1
}

cpu_job=$(submit --job-name=audiotok-cpu "$array" "${cpu_options[@]}" "$job_script" "$recipe" cpu "$shards")
gpu_job=$(submit --job-name=audiotok-gpu "$array" "${gpu_options[@]}" --dependency="afterany:$cpu_job" \
  "$job_script" "$recipe" gpu "$shards")
publish_job=$(submit --job-name=audiotok-publish "${cpu_options[@]}" --dependency="afterany:$gpu_job" \
  "$job_script" "$recipe")
echo "Submitted jobs $cpu_job (CPU stages), $gpu_job (models) and $publish_job (publish and export)."
