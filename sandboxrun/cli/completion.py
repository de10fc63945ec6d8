"""Completion scripts. They hold every word, so that a key press starts no program."""

type Words = dict[str, list[str]]  # what may follow each command; under "", what may come first

_BASH = """\
_sandboxrun() {
    local word words current=${COMP_WORDS[COMP_CWORD]} command=
    COMPREPLY=()
    for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do [[ $word == -- ]] && return; done
    ((COMP_CWORD > 1)) && command=${COMP_WORDS[1]}
    case $command in
CASES
    esac
    case ${COMP_WORDS[COMP_CWORD-1]} in
VALUES
    esac
    for word in $words; do
        [[ $word == "$current"* && ($word != -* || $current == -*) ]] && COMPREPLY+=("$word")
    done
    return 0
}
complete -o default -F _sandboxrun sandboxrun"""
_ZSH = """\
#compdef sandboxrun
_sandboxrun() {
    local offered command= dashes=${words[(i)--]}
    if ((dashes < CURRENT)); then
        shift $dashes words
        ((CURRENT -= dashes))
        _normal
        return
    fi
    ((CURRENT > 2)) && command=$words[2]
    case $command in
CASES
    esac
    case $words[CURRENT-1] in
VALUES
    esac
    local -a all=(${=offered})
    [[ $PREFIX == -* ]] || all=(${all:#-*})
    compadd -a all || _files
}
compdef _sandboxrun sandboxrun"""
_FISH = """\
function __sandboxrun_words
    set -l typed (commandline -opc)
    contains -- -- $typed; and return
    set -l words
    switch "$typed[2]"
CASES
    end
    switch "$typed[-1]"
VALUES
    end
    string match -q -- '-*' (commandline -ct); or set words (string match -v -- '-*' $words)
    string join \\n -- $words
end
complete -c sandboxrun -a '(__sandboxrun_words)'"""
SHELLS = {
    "bash": (_BASH, "        {}) words='{}' ;;"),
    "zsh": (_ZSH, "        {}) offered='{}' ;;"),
    "fish": (_FISH, "        case {}; set words {}"),
}


def script(shell: str, commands: Words, values: Words) -> str:
    """Write the script for a shell. `values` lists what may follow each option; an empty list stands for a file."""
    template, case = SHELLS[shell]
    cases = [case.format(f"'{name}'", " ".join(words)) for name, words in commands.items()]
    cases.append(case.format("'*'" if shell == "fish" else "*", " ".join(commands["run"])))
    options = [case.format(f"'{name}'", " ".join(words)) for name, words in values.items()]
    return template.replace("CASES", "\n".join(cases)).replace("VALUES", "\n".join(options))
