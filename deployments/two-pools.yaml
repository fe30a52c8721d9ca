# This file defines a nightly run whose models run on a work pool of GPU machines, and all else on one of CPU machines.
# Install audiotok where the workers run, and then run:
#
#   prefect work-pool create audiotok-cpu --type process
#   prefect work-pool create audiotok-gpu --type process
#   AUDIOTOK_RECIPE=s3://bucket/recipe.yaml prefect deploy --all --prefect-file deployments/two-pools.yaml
#   prefect worker start --pool audiotok-cpu             # on a CPU machine
#   prefect worker start --pool audiotok-gpu --limit 1   # on each GPU machine, since one run uses all its GPUs
#
# The recipe, the audio and the store must be on S3, or at the same absolute paths on every machine.
name: audiotok
pull: []  # the flows are part of the installed package

deployments:
  - name: nightly
    entrypoint: audiotok.flows.two_pools.two_pools
    work_pool:
      name: audiotok-cpu
    parameters:
      recipe: "{{ $AUDIOTOK_RECIPE }}"
      gpu_runs: 2
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW  # runs that were missed while the worker was down are not queued
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC

  - name: gpu
    entrypoint: audiotok.flows.two_pools.gpu_stages
    work_pool:
      name: audiotok-gpu
