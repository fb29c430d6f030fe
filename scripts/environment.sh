# Sourced by the other scripts: goes to the top of the checkout, names the environment in `venv`, and defines `prepare`.
#   PYTHON       the interpreter that makes the environment
#   TORCH        oldest, newest or a version, in place of the one in constraints.txt, in an environment of its own
#   TORCH_INDEX  with TORCH, the package index that has the wanted build
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# pyenv builds Python with no optimizations, and the tests then take a fifth longer. Prefer the system's build of the
# same version, if it can make an environment and has the headers that torch.compile needs.
default_python() {
    local plain='import sys, sysconfig
if "--enable-optimizations" not in sysconfig.get_config_var("CONFIG_ARGS"):
    print("python%d.%d" % sys.version_info[:2])'
    local name
    name=$(python3 -c "$plain" 2>/dev/null) || true
    if [[ -n $name && -e /usr/include/$name/Python.h ]] && "/usr/bin/$name" -c 'import ensurepip' 2>/dev/null; then
        echo "/usr/bin/$name"
    else
        echo python3
    fi
}

python=${PYTHON:-$(default_python)}
venv=.venv
constraints=constraints.txt
with_torch=  # a package that must come from the same index as torch
if [[ -n ${TORCH:-} ]]; then
    if [[ ! $TORCH =~ ^(oldest|newest|[0-9]+\.[0-9][0-9a-z.+]*)$ ]]; then
        echo "TORCH is '$TORCH'. It must be oldest, newest or a version such as 2.9.1." >&2
        exit 1
    fi
    venv=.venv-$("$python" -c 'import sys; print("py%d.%d" % sys.version_info[:2])')-torch-$TORCH
    if [[ -n ${TORCH_INDEX:-} ]]; then
        venv+=-$(basename "$TORCH_INDEX")  # pip would keep a build that it has from another index.
    fi
fi

pip_install() {
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "$@"
}

# Make the environment if it is missing, and pip install the arguments into it.
prepare() {
    if [[ ! -x $venv/bin/pip ]]; then
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "torchsteps needs Python 3.11 or newer. Name one, as in: PYTHON=python3.12 $0" >&2
            exit 1
        fi
        "$python" -m venv "$venv"
    fi
    echo "Installing into $venv; the first time takes a few minutes."
    if [[ -n ${TORCH:-} && $constraints != "$venv"/* ]]; then
        install_torch
    fi
    pip_install -c "$constraints" "$@"
}

# Go over to the zoo's environment, and fill it. It has torchvision, and so a torch that fits that.
prepare_zoo() {
    venv+=-zoo constraints=tests/zoo/constraints.txt with_torch=torchvision
    prepare -e '.[zoo]'
}

# torch comes first and is then pinned, so that pip cannot swap it for one that an optional library prefers.
install_torch() {
    local wanted=torch==$TORCH
    case $TORCH in
        oldest) wanted=torch==$(sed -n 's/^ *torch>=//p' setup.cfg) ;;
        newest) wanted=torch ;;
    esac
    pip_install --upgrade ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "$wanted" ${with_torch:+"$with_torch"}
    constraints=$venv/constraints.txt
    {
        grep -v '^torch==' constraints.txt
        "$venv/bin/python" -c 'from importlib.metadata import version; print("torch==" + version("torch"))'
    } >"$constraints"
}
