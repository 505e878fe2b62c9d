"""The `ehr-study` command. Each subcommand is a module with `main(argv)`, imported only when it is asked for."""

import sys
from importlib import import_module

SUBCOMMANDS = {
    "mplite-search": ("studies.mplite_search", "Tune MPLite for next-visit diagnoses or heart failure."),
    "ipdm-search": ("studies.ipdm_search", "Tune IPDM on ADNI, ICU vital signs or your own table."),
    "mplite-table": ("studies.mplite_table", "Tabulate ten backbones with and without MPLite."),
    "ipdm-experiments": ("studies.ipdm_experiments", "Run the IPDM paper's experiments."),
    "describe": ("studies.commands.describe", "Show a cohort's table, without training."),
    "predict": ("studies.commands.predict", "Score new patients with a study's winner."),
    "rerun": ("studies.commands.rerun", "Train a trial again from its run id."),
    "compare": ("studies.commands.compare", "Compare two studies' winners on the same test patients."),
    "status": ("studies.commands.status", "Show how far the studies have come."),
    "submit": ("studies.commands.submit", "Run a study as a job on a Ray cluster."),
    "sync": ("studies.commands.sync", "Copy a stored study to an MLflow server."),
    "fetch": ("studies.commands.fetch", "Download language models, for running with no network."),
    "ui": ("studies.commands.ui", "Open the studies' runs in MLflow."),
}
# For bash and zsh: eval "$(ehr-study completion)". Flags come from each command's --help, so they cannot go stale.
COMPLETION = f"""
[ -n "$ZSH_VERSION" ] && autoload -U +X bashcompinit && bashcompinit
_ehr_study() {{
    local word="${{COMP_WORDS[COMP_CWORD]}}" choices=""
    if [ "$COMP_CWORD" = 1 ]; then
        choices="{" ".join(SUBCOMMANDS)} completion --version"
    elif [[ "$word" == -* ]]; then
        choices="$(ehr-study "${{COMP_WORDS[1]}}" --help 2>&1 | grep -E '^(│| ) -' | grep -oE -- '--[a-z-]+' | sort -u)"
    fi
    COMPREPLY=($(compgen -W "$choices" -- "$word"))
}}
complete -o default -F _ehr_study ehr-study"""


def main() -> None:
    name, *argv = sys.argv[1:] or [""]
    if name in SUBCOMMANDS:
        sys.argv[0] = f"ehr-study {name}"
        import_module(SUBCOMMANDS[name][0]).main(argv)
        return
    if name in ("--version", "completion"):
        print(COMPLETION if name == "completion" else f"ehr-studies {import_module('studies').__version__}")
        return
    usage = "usage: ehr-study COMMAND [--help] | --version | completion\n\n" + "\n".join(
        f"  {one:18}{text}" for one, (_, text) in SUBCOMMANDS.items()
    )
    if name in ("", "-h", "--help"):
        print(usage)
    else:
        print(f"error: {name!r} is not a command.\n\n{usage}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
