# This file defines the `manual` and `nightly` deployments for a work pool named audiotok.
# Install audiotok where the worker runs, and then run:
#
#   prefect work-pool create audiotok --type process
#   AUDIOTOK_RECIPE=/absolute/path/recipe.yaml prefect deploy --all --prefect-file deployments/prefect.yaml
#   prefect worker start --pool audiotok
#
# A worker runs the flow in a temporary folder, so the recipe's path must be absolute.
name: audiotok
pull: []  # the flow is part of the installed package

deployments:
  - name: manual
    entrypoint: audiotok.flows.main.audiotok
    work_pool: &pool
      name: audiotok
    parameters: &parameters
      recipe: "{{ $AUDIOTOK_RECIPE }}"
    concurrency_limit:
      limit: 1
      collision_strategy: ENQUEUE

  - name: nightly
    entrypoint: audiotok.flows.main.audiotok
    work_pool: *pool
    parameters: *parameters
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW  # runs that were missed while the worker was down are not queued
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
