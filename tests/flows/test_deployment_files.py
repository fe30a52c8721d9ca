"""Check the Dockerfile, the Kubernetes files and the Slurm scripts with the tools that run without a cluster."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template

import pytest

from tests.support.corpus import computed, run, whole
from tests.support.servers import BIN, ROOT, command

DEPLOYMENTS = ROOT / "deployments"
KUBERNETES_PACKAGES = ROOT / ".ci/aside/prefect-kubernetes"
NEEDS_DEBIAN_AS_ROOT = ("apt-get ", "useradd ")


def docker_instructions(target):
    """Return the (instruction, text) pairs that build a target."""
    stages = {}
    for line in (DEPLOYMENTS / "Dockerfile").read_text().splitlines():
        instruction, _, text = line.partition(" ")
        if instruction == "FROM":
            parent, _, name = text.split()
            stages[name] = current = list(stages.get(parent, []))
        elif instruction.isupper():
            current.append((instruction, text))
    return stages[target]


def test_the_two_images_install_audiotok_with_the_same_commands():
    def installing(target):
        steps = [step for step in docker_instructions(target) if step[0] in ("RUN", "COPY")]
        return [step for step in steps if not step[1].startswith(NEEDS_DEBIAN_AS_ROOT)]

    assert installing("cpu") == installing("cuda")
    sent_to_docker = (DEPLOYMENTS / "Dockerfile.dockerignore").read_text().split()
    copied = [name for instruction, text in installing("cpu") if instruction == "COPY" for name in text.split()[:-1]]
    assert sorted(copied) == sorted(name[1:] for name in sent_to_docker if name.startswith("!"))


@pytest.mark.download
@pytest.mark.skipif("AUDIOTOK_TEST_TORCH_INDEX" not in os.environ, reason="AUDIOTOK_TEST_TORCH_INDEX is not set")
def test_dockerfile_s_own_commands_install_an_audiotok_that_runs(corpus, server, tmp_path_factory, tiny_mimi):
    image = tmp_path_factory.mktemp("image")
    base_python = Path(sys.base_prefix, "bin")
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    env |= {"PATH": f"{base_python}:/usr/bin:/bin", "TORCH_INDEX": env["AUDIOTOK_TEST_TORCH_INDEX"]}
    for instruction, original_text in docker_instructions("cpu"):
        text = original_text.replace("/opt/", f"{image}/")
        if instruction == "ENV" and "/opt/" in original_text:
            env |= dict(word.split("=") for word in shlex.split(Template(text).substitute(env)))
        elif instruction == "WORKDIR" and "/opt/" in original_text:
            (folder := Path(text)).mkdir()
        elif instruction == "COPY":
            *names, destination = text.split()
            subprocess.run(["cp", "-RP", *names, folder / destination], cwd=ROOT, check=True)
        elif instruction == "RUN" and not text.startswith(NEEDS_DEBIAN_AS_ROOT):
            cwd = image / "source" if (image / "source").exists() else image
            done = subprocess.run(text, shell=True, cwd=cwd, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
    shutil.rmtree(image / "source")

    corpus.captioned(2)
    recipe = corpus.recipe(stages={"codec": {"model": tiny_mimi}, "quality": {}})
    done = command(image / "venv/bin/audiotok", "run", recipe, "--json", env={"PYTHONPATH": None}, cwd=corpus.root)
    shutil.rmtree(image)
    assert done.returncode == 0, done.stderr
    assert computed(json.loads(done.stdout)) == {"codec": 2, "quality": 2, "quality_bandwidth": 2}


# This builds each deployment's job as Prefect's Kubernetes worker does, and checks it against Kubernetes' own schema.
RENDER_JOBS = """
import asyncio, copy, json, sys

import kubernetes_validate
import yaml
from prefect.client.orchestration import get_client
from prefect_kubernetes.worker import KubernetesWorkerJobConfiguration


async def render(client, name):
    deployment = await client.read_deployment_by_name(name)
    pool = await client.read_work_pool(deployment.work_pool_name)
    flow_run = await client.create_flow_run_from_deployment(deployment.id, parameters={"recipe": "s3://b/r.yaml"})
    values = deployment.job_variables
    job = await KubernetesWorkerJobConfiguration.from_template_and_values(pool.base_job_template, values)
    job.prepare_for_flow_run(flow_run, deployment, await client.read_flow(deployment.flow_id), pool)
    await client.delete_flow_run(flow_run.id)

    manifest = copy.deepcopy(job.job_manifest)
    pod = manifest["spec"]["template"]["spec"]
    del pod["parallelism"], pod["completions"]  # Prefect requires them there, and Kubernetes ignores them.
    kubernetes_validate.validate(manifest, "1.33", strict=True)
    return pod


async def main():
    kubernetes_validate.validate(yaml.safe_load(open(sys.argv[1])), "1.33", strict=True)
    async with get_client() as client:
        print(json.dumps([await render(client, name) for name in sys.argv[2:]]))


asyncio.run(main())
"""


@pytest.mark.skipif(not KUBERNETES_PACKAGES.is_dir(), reason="prefect-kubernetes is not there; .ci/run installs it")
def test_kubernetes_jobs_are_valid_and_have_a_gpu_the_models_shared_memory_and_secrets(stock_server, tmp_path):
    folder = DEPLOYMENTS / "kubernetes"
    env = {"AUDIOTOK_IMAGE": "team/audiotok", "AUDIOTOK_RECIPE": "s3://b/r.yaml", "PYTHONPATH": KUBERNETES_PACKAGES}

    def succeed(*line):
        done = command(*line, env=env, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    for pool in ("audiotok-cpu", "audiotok-gpu"):
        template = "--base-job-template", folder / "job-template.json"
        succeed("prefect", "work-pool", "create", pool, "--type", "kubernetes", *template)
    succeed("prefect", "--no-prompt", "deploy", "--all", "--prefect-file", folder / "prefect.yaml")
    names = "audiotok-two-pools/nightly", "audiotok-gpu/gpu"
    pods = json.loads(succeed("python", "-c", RENDER_JOBS, folder / "model-cache.yaml", *names))

    for pod, tag, gpus in zip(pods, ("cpu", "cuda"), (0, 1), strict=True):
        [container] = pod["containers"]
        assert (container["image"], container["resources"]["limits"]["nvidia.com/gpu"]) == (
            f"team/audiotok:{tag}",
            gpus,
        )
        assert len(pod["tolerations"]) == gpus
        assert container["args"] == ["prefect", "flow-run", "execute"]
        assert container["envFrom"] == [{"secretRef": {"name": "audiotok"}}]
        volumes = {volume.pop("name"): volume for volume in pod["volumes"]}
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        assert mounts["/dev/shm"] == {"emptyDir": {"medium": "Memory"}}
        assert mounts["/models"] == {"persistentVolumeClaim": {"claimName": "audiotok-models"}}
    assert "HF_HOME=/models " in (DEPLOYMENTS / "Dockerfile").read_text()


# This stands in for sbatch. It runs a job's tasks at once from a copy of the script, but loses task 1 of a GPU array.
SBATCH = """
import json, os, pathlib, shutil, subprocess, sys

log = pathlib.Path(os.environ["SBATCH_LOG"])
options = dict(word.partition("=")[::2] for word in sys.argv[1:] if word.startswith("--"))
script, *arguments = [word for word in sys.argv[1:] if not word.startswith("--")]
copy = shutil.copy(script, log.with_name("slurm_script"))
first, last = map(int, options.get("--array", "0-0").split("-"))
outputs = []
for task in range(first, last + 1):
    if not ("--gpus" in options and task == 1):
        env = os.environ | ({"SLURM_ARRAY_TASK_ID": str(task)} if "--array" in options else {})
        outputs.append(subprocess.check_output([copy, *arguments], env=env, cwd="/", text=True))
with log.open("a") as file:
    print(json.dumps({"options": options, "outputs": outputs}), file=file)
print(f"{100 + len(log.read_text().splitlines())};cluster")
"""


def test_slurm_scripts_publish_one_run_s_version_though_a_task_is_lost(corpus, server, tiny_mimi, tmp_path_factory):
    sbatch = tmp_path_factory.mktemp("slurm") / "sbatch"
    sbatch.write_text(f"#!{sys.executable}\n{SBATCH}")
    sbatch.chmod(0o755)
    env = {"PATH": f"{sbatch.parent}:{BIN}:{os.environ['PATH']}", "SBATCH_LOG": sbatch.with_name("log")}
    corpus.captioned(6)
    stages = {"mel": {"x_res": 8}, "codec": {"model": tiny_mimi}}
    recipe = corpus.recipe(stages=stages).rename(corpus.root / "my $(recipe); 1.yaml")

    submit = DEPLOYMENTS / "slurm/submit.sh"
    for wrong_arguments in ([recipe.name], [recipe.name, "0"], [recipe.name, "2+2"], ["absent.yaml", "2"]):
        assert command(submit, *wrong_arguments, env=env, cwd=corpus.root).returncode != 0
    assert not env["SBATCH_LOG"].exists()
    done = command(submit, recipe.name, 2, env=env, cwd=corpus.root)
    assert done.stdout.startswith("Submitted jobs 101 (CPU stages), 102 (models) and 103"), done.stderr

    jobs = [json.loads(line) for line in env["SBATCH_LOG"].read_text().splitlines()]
    assert [job["options"].get("--dependency") for job in jobs] == [None, "afterany:101", "afterany:102"]
    assert [job["options"].get("--gpus") for job in jobs] == [None, "1", None]
    [summary] = jobs[2]["outputs"]
    assert re.search(r"Published version 1.*mel +0 computed.*codec +[1-5] computed", summary, re.DOTALL), summary
    run(corpus.recipe(stages=stages, store="alone"))
    assert whole(corpus.store) == whole(corpus.root / "alone")


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_slurm_scripts_pass_shellcheck():
    done = subprocess.run(["shellcheck", *DEPLOYMENTS.glob("slurm/*")], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
