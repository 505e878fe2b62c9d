"""What a user of a release had on disk: data, a language model, and a study of each kind with its MLflow store.

    python -m tests.studies.released CHECKOUT tests/fixtures/release-VERSION.tar.xz

makes the fixture with the code in CHECKOUT. Never make one again: add one. Studies, flags and MLflow all name absolute
paths, so commands run in a mount namespace where the user's folder is /mnt, as it was when the fixture was made.
"""

import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.studies import faults

SMALL_MPLITE = "hidden_size = 8\nbackbone_size = 8\ndropout = {low = 0.0, high = 0.5}\n"
SMALL_IPDM = 'lr = {low = 1e-4, high = 1e-2, log = true}\nwording = ["levels", "embedded"]\n'
TABLE = "--data table/stays.csv --label outcome --subject mrn --plm electra --epochs 2"
# Two run as scripts and two as subcommands, since a study remembers which.
COMMANDS = {
    "mplite": "ehr-studies/studies/mplite_search.py --data visits --space mplite.toml --epochs 3 --pretrain-epochs 2 "
    "--trials 3 --finalists 2 --final-seeds 2",
    "ipdm": f"-m studies.cli ipdm-search {TABLE} --space ipdm.toml --trials 2 --finalists 1 --final-seeds 2",
    "table": "ehr-studies/studies/mplite_table.py --data visits --task heart_failure --backbone retain --epochs 2 "
    "--seeds 2",
    "experiments": f"-m studies.cli ipdm-experiments {TABLE} --experiment baselines --model ipdm logistic_regression "
    "--trials 1 --seeds 2",
}
PREDICTED = {"mplite": "visits", "ipdm": "table/stays.csv"}
ONE_LAYER = {"num_attention_heads": 1, "num_hidden_layers": 1}


def python(home, words, checkout):
    """Run Python in `home`, where `checkout` is the installed product, and return its output."""
    (home / "ehr-studies").unlink(missing_ok=True)
    (home / "ehr-studies").symlink_to(checkout)
    script = 'mount --bind "$0" /mnt && cd /mnt && hostname workstation && exec "$@"'
    command = ["unshare", "--mount", "--uts", "sh", "-c", script, home, sys.executable, *words.split()]
    with faults.no_route(), faults.started(command, {"PYTHONPATH": str(checkout), "HF_HUB_OFFLINE": "1"}) as process:
        return process.ends_with(0)


def make(checkout, fixture):
    from tests.ehr_models.ipdm.miniature import save_model
    from tests.studies.serving.winners import write_table, write_visits

    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        write_visits(home / "visits")
        write_table(home / "table/stays.csv")
        save_model(home / "electra", embedding_size=8, hidden_size=8, intermediate_size=8, **ONE_LAYER)
        (home / "mplite.toml").write_text(SMALL_MPLITE)
        (home / "ipdm.toml").write_text(SMALL_IPDM)
        for study, words in COMMANDS.items():
            python(home, f"{words} --name {study} --cpus 1", checkout)
            (home / "runs" / study / "study.log").unlink()  # it names this machine's libraries
        for study, data in PREDICTED.items():
            python(home, f"-m studies.cli predict {study} --data {data} --out {study}-predictions.csv", checkout)
        (home / "ehr-studies").unlink()
        for compiled in list(home.rglob("__pycache__")):
            shutil.rmtree(compiled)
        with tarfile.open(fixture, "w:xz", preset=9) as archive:
            archive.add(home, ".")


if __name__ == "__main__":
    make(*(Path(word).resolve() for word in sys.argv[1:]))
