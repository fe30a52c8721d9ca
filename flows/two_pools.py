"""The nightly flow for a team with two work pools: one of CPU machines and one of GPU machines.

    audiotok-cpu ─┬─ audiotok-gpu, shard 0/N ─┬─ audiotok-publish
                  ├─ audiotok-gpu, shard 1/N ─┤
                  └─ ...                     ─┘

The parent flow runs on the CPU pool. The first and the last child run in its own process, so that it never waits for a
second slot in its own pool. The GPU children are runs of a deployment on the other pool. They all share one store.
"""

import logging
from typing import Annotated, Any

from prefect import flow
from pydantic import Field, WithJsonSchema

from audiotok.errors import AudiotokError
from audiotok.flows.child_runs import check_deployment_exists, run_deployment_children, run_subflow
from audiotok.flows.main import run_tasks
from audiotok.flows.parameter_form import hide_none_defaults
from audiotok.ingest.corpus_shard import MAX_SHARDS, CorpusShard
from audiotok.pipeline.recipe import load_recipe
from audiotok.pipeline.run_options import CPU, GPU, RunPart
from audiotok.pipeline.summary import headline, summary_lines
from audiotok.tasks.artifacts import delete_artifacts_of_earlier_attempts, show_summary
from audiotok.tasks.run_log import log_text

_Minutes = Annotated[Annotated[float, Field(gt=0)] | None, WithJsonSchema({"type": "number"})]


@flow(name="audiotok-cpu", flow_run_name="CPU stages")
def cpu_stages(recipe: str, gpu_runs: int) -> dict[str, Any]:
    """Compute all that needs no model, and find which of `gpu_runs` shards have work left for a GPU."""
    return run_tasks(recipe, part=RunPart(only=[CPU], gpu_runs=gpu_runs))


@flow(name="audiotok-gpu")
def gpu_stages(recipe: str, shard: str = "0/1") -> dict[str, Any]:
    """Compute the stages that have a model, for one shard of the corpus.

    Args:
        recipe: The recipe's absolute path or URL, as the machine that runs the flow sees it.
        shard: The part of the corpus, such as 3/8. Shards count from 0.
    """
    return run_tasks(recipe, part=RunPart(only=[GPU], shard=CorpusShard.parse(shard)))


@flow(name="audiotok-publish", flow_run_name="publish and export")
def publish_and_export(recipe: str, override_gates: bool) -> dict[str, Any]:
    """Compute whatever is still missing, publish a version and write the exports."""
    return run_tasks(recipe, override_gates=override_gates)


@hide_none_defaults
@flow(name="audiotok-two-pools")
def two_pools(
    recipe: str,
    gpu_runs: Annotated[int, Field(ge=1, le=MAX_SHARDS)] = 1,
    gpu_deployment: str = "audiotok-gpu/gpu",
    gpu_timeout_minutes: _Minutes = None,
    override_gates: bool = False,
) -> dict[str, Any]:
    """Run a recipe's CPU stages here and its models on a pool of GPUs, and then publish and export.

    Args:
        recipe: The recipe's absolute path or URL, which the machines of both pools must be able to read.
        gpu_runs: How many runs share the work on the GPU pool. A run whose share is empty is not started.
        gpu_deployment: The deployment of the flow audiotok-gpu, as FLOW/NAME.
        gpu_timeout_minutes: Cancel and retry a GPU run that has not ended after this long, waiting included.
        override_gates: Publish this once even if the run trips a gate, or a rollback holds the store.
    """
    recipe = recipe.strip()
    delete_artifacts_of_earlier_attempts()
    try:
        _check_stage_names(recipe)
        check_deployment_exists(gpu_deployment)
        cpu_summary = run_subflow(lambda: cpu_stages(recipe, gpu_runs))

        shards = [str(CorpusShard(index, gpu_runs)) for index in cpu_summary["part"]["waiting_shards"]]
        gpu_line = _describe_gpu_runs(cpu_summary["part"]["waiting"], len(shards))
        log_text(logging.INFO, gpu_line)
        parameters_by_run_name = {f"GPU shard {shard}": {"recipe": recipe, "shard": shard} for shard in shards}
        run_deployment_children(gpu_deployment, parameters_by_run_name, gpu_timeout_minutes)

        summary = run_subflow(lambda: publish_and_export(recipe, override_gates))
    except Exception as error:
        show_summary("The run failed.", [("error", str(error))])
        raise
    show_summary(headline(summary), [("GPU pool", gpu_line), *summary_lines(summary)])
    return summary


def _check_stage_names(recipe: str) -> None:
    """Raise AudiotokError if the recipe is wrong, or has a stage whose name hides one of the words of `only`."""
    for name in load_recipe(recipe).stages:
        if name in (CPU, GPU):
            raise AudiotokError(f"A recipe that runs on two pools cannot have a stage named {name}. Rename it.")


def _describe_gpu_runs(waiting_counts: dict[str, int], run_count: int) -> str:
    if not run_count:
        return "There is nothing to encode, so no run is needed."
    waiting = ", ".join(f"{count:,} for {step}" for step, count in waiting_counts.items())
    return f"Runs: {run_count:,}. Clips or recordings that wait for them: {waiting}."
