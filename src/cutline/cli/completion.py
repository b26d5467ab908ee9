"""The command `--completion`."""

from typing import Literal

from cutline.cli.app import app

# cyclopts completes file names only for `Path` parameters. These are strings, because they may be URLs or hub ids.
_FILE_COMPLETION_SCRIPTS = {
    "bash": "complete -o default -F _cutline cutline",
    "zsh": """_cutline() {
  local insert=$compstate[insert]  # Showing an argument's description would clear it.
  if [[ $CURRENT = 2 || $PREFIX = -* ]]; then _cyclopts_cutline; compstate[insert]=$insert; else _files; fi
}
compdef _cutline cutline""",
    "fish": "",
}


def completion(shell: Literal["bash", "zsh", "fish"], /) -> int:
    print(app.generate_completion(shell=shell), _FILE_COMPLETION_SCRIPTS[shell], sep="\n")
    return 0
