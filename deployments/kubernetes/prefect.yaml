# This file defines the nightly run of ../two-pools.yaml for two Kubernetes work pools. docs/deploying.md has the steps.
# The variables under `job_variables` are described in job-template.json.
name: audiotok
pull: []  # the flows are part of the image

deployments:
  - name: nightly
    entrypoint: audiotok.flows.two_pools.two_pools
    work_pool:
      name: audiotok-cpu
      job_variables:
        image: "{{ $AUDIOTOK_IMAGE }}:cpu"
        cpu: "16"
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
      job_variables:
        image: "{{ $AUDIOTOK_IMAGE }}:cuda"
        gpus: 1
        tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
