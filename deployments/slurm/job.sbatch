#!/usr/bin/env bash
# Run one job of submit.sh. A task of an array gets three arguments: the recipe, `cpu` or `gpu`, and the number of
# shards. The job that publishes gets only the recipe.
#
# The number of shards is an argument, and not the array's size, so that you can submit a few failed tasks again.
#SBATCH --requeue
set -euo pipefail

recipe=$1
part=()
if [[ $# -gt 1 ]]; then
  part=(--only "$2" --shard "$SLURM_ARRAY_TASK_ID/$3")
fi

# Unless PREFECT_API_URL names a server, each job starts one of its own. Jobs must not share its SQLite database.
PREFECT_HOME=$(mktemp --directory)
export PREFECT_HOME
trap 'rm -rf -- "$PREFECT_HOME"' EXIT

audiotok run "$recipe" "${part[@]}"
