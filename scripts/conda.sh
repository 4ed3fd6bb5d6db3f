# Shared functions of the scripts that install an interpreter from conda-forge.

# create_conda_env DIRECTORY PACKAGE...: create an environment from conda-forge with any installed client.
create_conda_env() {
    client=$(command -v micromamba || command -v mamba || command -v conda) || {
        echo "This needs micromamba, mamba or conda on PATH, to get a Python from conda-forge." >&2
        exit 1
    }
    if [ -e "$1" ]; then
        echo "$1 already exists. Delete it, or pass another directory." >&2
        exit 1
    fi
    case $1 in /*) prefix=$1 ;; *) prefix=$PWD/$1 ;; esac
    shift
    "$client" create --yes --quiet --override-channels --channel conda-forge --prefix "$prefix" pip "$@"
}

# pip_install DIRECTORY PACKAGE...: install without dependencies, whose pinned versions are unavailable.
pip_install() {
    python=$1/bin/python
    shift
    PIP_ROOT_USER_ACTION=ignore "$python" -m pip install --quiet --disable-pip-version-check --no-deps "$@"
}
