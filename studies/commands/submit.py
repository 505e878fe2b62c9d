"""`ehr-study submit`: runs a study as a Ray job."""

import logging
import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ehr_models.errors import InputError
from studies.cli import SUBCOMMANDS
from studies.engine.command import command
from studies.engine.errors import StudyFailed
from studies.engine.options import PASSWORD_IN_ADDRESS, refuse_password

# Ray logs a job's variables and shows them to all its users, so none of these may be a secret.
PASSED_ON = ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME")
SECONDS_TO_STOP = 60  # Ray would kill the driver three seconds after asking it to stop


@dataclass(frozen=True)
class Options:
    """Run a study on a Ray cluster: ehr-study submit --address URL -- mplite-search --data DIR ...

    After `--` comes a subcommand or your own script, with its flags. Their paths are those of the head node, relative
    to its home folder; only --space and the script are read here. The token is Ray's own: ~/.ray/auth_token,
    RAY_AUTH_TOKEN_PATH or RAY_AUTH_TOKEN.
    """

    address: str | None = None
    """The cluster's dashboard, such as http://127.0.0.1:8265. Default: RAY_API_SERVER_ADDRESS or RAY_ADDRESS."""
    detach: bool = False
    """Return at once, and leave the job running."""
    env_file: str | None = None
    """A file on the head node with NAME=VALUE lines, such as your passwords, that the job's shell reads first."""
    follow: str | None = None
    """Show this job's output until it ends, in place of submitting one."""
    stop: str | None = None
    """Stop this job. Submitting the same command again resumes its study."""


def submit(options: Options, words: Sequence[str]) -> None:
    if sum(map(bool, (words, options.follow, options.stop))) != 1:
        raise InputError("Give one of: a study after `--` (such as `-- mplite-search`), --follow JOB or --stop JOB.")
    address = options.address or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS") or ""
    if not address.startswith(("http://", "https://")):
        raise InputError("Give --address the cluster's dashboard, such as http://127.0.0.1:8265.")
    for word in (address, *words):
        refuse_password("An address", word, "put it in a file on the head node that --env-file names")
    os.environ.update(RAY_API_SERVER_ADDRESS=address, RAY_USAGE_STATS_ENABLED="0")  # Ray prefers it to an argument

    from ray.exceptions import AuthenticationError

    with tempfile.TemporaryDirectory() as code:
        entrypoint = prepare(words, Path(code), options.env_file) if words else ""
        try:
            _manage(options, address, entrypoint, code)
        except AuthenticationError:
            raise InputError(
                f"The cluster at {address} refused the token. Copy the head's ~/.ray/auth_token to the same place "
                "here, or name the file in RAY_AUTH_TOKEN_PATH."
            ) from None
        except OSError:  # which the errors of `requests` are
            raise InputError(
                f"No Ray dashboard answers at {address}. Check the address and any tunnel; a running job goes on."
            ) from None
        except RuntimeError as error:
            raise InputError(f"Ray: {str(error).strip()}") from None


def prepare(words: Sequence[str], code: Path, env_file: str | None) -> str:
    """Fill `code` with what is uploaded, and return the job's shell command."""
    from studies.engine.execution.upload import stage_code

    study, *flags = words
    if study in SUBCOMMANDS:
        stage_code(code)
        program = f"-P -m studies.cli {study}"
    elif study.endswith(".py") and Path(study).is_file():
        stage_code(code, Path(study).resolve().parent)
        shutil.copyfile(study, code / Path(study).name)
        program = f'"$code"/{shlex.quote(Path(study).name)}'
    else:
        raise InputError(f"{study!r} is neither a script nor one of: {', '.join(SUBCOMMANDS)}.")
    flags = [part for flag in flags for part in (flag.split("=", 1) if flag.startswith("--space=") else [flag])]
    quoted = [shlex.quote(flag) for flag in flags]
    if "--space" in flags[:-1]:
        place = flags.index("--space") + 1
        if Path(flags[place]).suffix.lower() != ".toml":
            raise InputError("--space is uploaded, so it must be a .toml file.")
        shutil.copyfile(flags[place], code / "space.toml")
        quoted[place] = '"$code"/space.toml'
    secrets = [f'set -a && . "$(realpath -- {shlex.quote(env_file.removeprefix("~/"))})"'] if env_file else []
    # The job's own folder is deleted after it, so the study starts from the home folder.
    return " && ".join(['code="$PWD"', "cd", *secrets, " ".join(["exec python", program, *quoted])])


def _manage(options: Options, address: str, entrypoint: str, code: str) -> None:
    from ray.job_submission import JobSubmissionClient

    logging.disable(logging.INFO)
    client = JobSubmissionClient(address)
    job = options.follow or options.stop
    if job is None:
        variables = {name: os.environ[name] for name in PASSED_ON if os.environ.get(name)}
        if any(map(PASSWORD_IN_ADDRESS.search, variables.values())):
            raise InputError("MLFLOW_TRACKING_URI holds a password, which Ray would log. Move it to an --env-file.")
        variables["RAY_JOB_STOP_WAIT_TIME_S"] = str(SECONDS_TO_STOP)
        job = client.submit_job(entrypoint=entrypoint, runtime_env={"working_dir": code, "env_vars": variables})
        print(f"Submitted {job}.", flush=True)
    again = f"ehr-study submit --address {shlex.quote(address)}"
    try:
        if options.stop:
            client.stop_job(job)
            while not (status := client.get_job_status(job)).is_terminal():
                time.sleep(0.5)
            print(f"{job} has {status.lower()}.")
            return
        if not options.detach:
            _follow(client, job)
            return
    except KeyboardInterrupt:
        pass
    print(f"The job goes on.\n  {again} --follow {job}\n  {again} --stop {job}")


def _follow(client: Any, job: str) -> None:
    """Show the job's output, and end as it ends."""
    shown = 0
    while True:
        info, output = client.get_job_info(job), client.get_job_logs(job)
        print(output[shown:], end="", flush=True)
        shown = max(shown, len(output))
        if info.status == "SUCCEEDED":
            return
        if info.status == "STOPPED":
            raise StudyFailed("The job was stopped. Submitting the same command resumes the study.")
        if info.status == "FAILED" and info.driver_exit_code in (1, 2, 130):
            sys.exit(info.driver_exit_code)  # its output has said why
        if info.status == "FAILED":
            raise StudyFailed(f"The job failed: {info.message.splitlines()[0]}")
        time.sleep(1)


def main(argv: list[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    split = words.index("--") if "--" in words else len(words)
    command(Options, lambda options: submit(options, words[split + 1 :]), words[:split])
