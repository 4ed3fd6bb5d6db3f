# The set-up that scripts/demo, scripts/test and .ci/run share. Source it in the repository's root.

# Workers start many times faster from cached bytecode.
unset PYTHONDONTWRITEBYTECODE

# is_python COMMAND VERSION: whether it runs and has that version. A pyenv shim can be on PATH and still fail.
is_python() {
    [ "$("$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)" = "$2" ]
}

# find_python VERSION...: print an interpreter of the first version that is on PATH, in pyenv or known to uv.
find_python() {
    for version; do
        for candidate in "python$version" python3 \
            "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python \
            "$(uv python find --no-project --system "$version" 2>/dev/null)"; do
            if is_python "$candidate" "$version" && "$candidate" -c 'import ensurepip' 2>/dev/null; then
                command -v "$candidate"  # a path, since uv would take a bare name for a version to download
                return
            fi
        done
    done
    echo "Found no Python with the venv module in any of these versions: $*." >&2
    echo "On Debian or Ubuntu: apt-get install python3-venv. With uv: uv python install $1" >&2
    return 1
}

# prepare_venv FOLDER PINS VERSION...: make FOLDER hold the pinned packages and this checkout, unless it does already.
prepare_venv() {
    venv_directory=$1 pins=$2
    shift 2
    stamp="$(cksum <"$pins") $(pwd -P)"
    if ! "$venv_directory/bin/python" -c '' 2>/dev/null; then
        python=$(find_python "$@") || exit 1
        echo "Making $venv_directory with $("$python" --version). The first set-up installs about 2 GB." >&2
        rm -f "$venv_directory/installed-pins" "$venv_directory"/bin/python*  # links to an interpreter that is gone
        "$python" -m venv "$venv_directory"
    elif ! "$venv_directory/bin/python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "$venv_directory has a Python older than 3.11. Delete or rename it, and run this again." >&2
        exit 1
    fi
    [ "$(cat "$venv_directory/installed-pins" 2>/dev/null)" = "$stamp" ] && return

    rm -f "$venv_directory/installed-pins"
    "$venv_directory/bin/python" -c 'import pip' 2>/dev/null || "$venv_directory/bin/python" -m ensurepip >&2
    "$venv_directory/bin/python" -m pip install --quiet --disable-pip-version-check "$(grep '^uv==' "$pins")" >&2
    # uv is many times faster, but only pip reads pip.conf, which may name a mirror.
    "$venv_directory/bin/python" -m uv pip install --system-certs --python "$venv_directory" --no-deps -r "$pins" -e . >&2 ||
        "$venv_directory/bin/python" -m pip install --no-deps -r "$pins" -e . >&2
    echo "$stamp" >"$venv_directory/installed-pins"
}

# prepare_main_venv: .venv, on a Python that can run the dashboard if there is one, and a word on missing libraries.
prepare_main_venv() {
    prepare_venv .venv requirements/dev.txt 3.12 3.13 3.14 3.11
    .venv/bin/python -m envfactory check --quiet renderer >&2 || true
}
