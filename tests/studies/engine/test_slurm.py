"""The manual's Slurm script under a real Slurm, with no network: apt-get install slurmctld slurmd slurm-client."""

import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from studies.engine.storage.folder import Folder
from tests import servers
from tests.studies import faults

# One node, which claims what the script asks for. Its GPU is only declared.
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
GresTypes=gpu
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 RealMemory=70000 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_documented_script_is_stopped_before_its_wall_time_and_resumed_by_the_next(real_data):
    controller, node = servers.program("slurmctld"), servers.program("slurmd")
    with faults.no_route(), tempfile.TemporaryDirectory(dir="/tmp") as name:
        root = Path(name)
        # Slurm resolves no address, not even loopback's, on a machine that has no other.
        faults.ip("link add name lan type bridge", "addr add 10.77.0.1/24 dev lan", "link set lan up")
        (root / "slurm.conf").write_text(CONFIGURATION.format(host=socket.gethostname().partition(".")[0], root=root))
        (root / "gres.conf").write_text("Name=gpu File=/dev/zero\n")
        (root / "project/ada").mkdir(parents=True)
        (root / "project/ada/venv").symlink_to(sys.prefix)
        (root / "project/mimic").symlink_to(real_data / "mimic-iv-clinical-database-demo-2.2")
        script = re.search(r"```bash\n(#!/bin/bash.*?)```", (servers.ROOT / "docs/cluster.md").read_text(), re.S)[1]
        (root / "job.sh").write_text(script.replace("/project", f"{root}/project"))
        environment = {"SLURM_CONF": str(root / "slurm.conf")}

        def slurm(*words):
            return subprocess.check_output(words, env=servers.clean_environment() | environment, cwd=root, text=True)

        daemons = "unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-c", f"{controller} -D & {node} -D & wait"
        with faults.started(daemons, environment) as running:
            running.until(lambda: "slurmd started" in running.output and "Running as primary" in running.output)
            job = slurm("sbatch", "--parsable", "job.sh").strip()
            folder = Folder(root / "project/ada/runs/mplite-diagnosis")
            running.until(lambda: folder.read_status().get("ended"))
            slurm("scontrol", "update", f"JobId={job}_1", "TimeLimit=2")  # so Slurm's own signal is due
            faults.wait_for(lambda: not slurm("squeue", "--noheader"), "the array to end", seconds=900)
        outputs = [(root / f"slurm-{job}_{number}.out").read_text() for number in range(1, 7)]
        assert "Stopped. The same command resumes" in outputs[0] and "Best setting" not in outputs[0]
        assert "Starting Ray" in outputs[1] and "Best setting" in outputs[1]
        assert all("Best setting" in output and "Starting Ray" not in output for output in outputs[2:])
        audit = faults.Audit(folder.path.parent, name=folder.name)
        assert sum(run.kind == "trial" for run in audit.record.runs) == 200
        runs = faults.mlflow_runs(faults.mlflow_client(folder.path.parent), folder)
        assert len(runs) == len(audit.record.runs) + 1 and "RUNNING" not in {run.info.status for run in runs}
