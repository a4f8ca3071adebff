# shellcheck shell=sh
# What scripts/demo, scripts/test and .ci/run share. Source it from the repository's root.

missing=

die() {
    echo "$0: $*" >&2
    exit 1
}

run_make() {
    make -s -j "$(getconf _NPROCESSORS_ONLN)" "$@"
}

# want PACKAGE PROBE...: notes a Debian package as missing if the probe fails. Probing, rather than
# asking dpkg, respects tools that came from elsewhere and works on other systems.
want() {
    package=$1
    shift
    "$@" >/dev/null 2>&1 && return
    # Header probes also fail for want of a compiler, so dpkg gets a second opinion.
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] && return
    missing="$missing $package"
}

has_header() {
    # shellcheck disable=SC2086 # both may hold several words
    ${CC:-cc} ${CPPFLAGS:-} -E -include "$1" -x c /dev/null
}

want_build_tools() {
    want make command -v make
    # shellcheck disable=SC2086
    want gcc ${CC:-cc} --version
    want libc6-dev has_header stdio.h
    want libyajl-dev has_header yajl/yajl_parse.h
    want zlib1g-dev has_header zlib.h
    want libsqlite3-dev has_header sqlite3.h
}

want_test_tools() {
    want_build_tools
    want pkg-config command -v pkg-config
    want check has_header check.h
    want g++ command -v c++
    want libopenblas-dev pkg-config --exists openblas
    want libopenmpi-dev pkg-config --exists mpi-c
    want openmpi-bin command -v mpirun
}

# Whether a Python can make an environment in which Inductor can compile.
is_complete_python() {
    "$1" -c 'import ensurepip, os, sys, sysconfig, venv
header = os.path.join(sysconfig.get_path("include"), "Python.h")
sys.exit(sys.version_info < (3, 10) or not os.path.exists(header))' 2>/dev/null
}

# The system's Python is built with profile-guided optimization. One from pyenv, say, usually is
# not, and takes 40% longer.
base_python() {
    if [ -z "${PYTHON-}" ] && is_complete_python /usr/bin/python3; then
        echo /usr/bin/python3
    else
        echo "${PYTHON:-python3}"
    fi
}

want_venv() {
    want python3-venv "$(base_python)" -c 'import ensurepip, venv'
}

as_root() {
    if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo "$@"; fi
}

install_missing() {
    [ -n "$missing" ] || return 0
    command -v apt-get >/dev/null ||
        die "install what Debian calls these packages, then run this again:$missing"
    [ "$(id -u)" -eq 0 ] || command -v sudo >/dev/null ||
        die "run this as root, then try again: apt-get update && apt-get install$missing"
    echo "Installing$missing"
    # An unrelated source that is down fails the update, but need not stop the install.
    as_root apt-get update -qq || true
    # shellcheck disable=SC2086
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
        -o DPkg::Lock::Timeout=300 $missing >/dev/null || die "could not install$missing"
    missing=
}

# install_packages FOLDER ARGUMENT...: uv takes a fraction of pip's time, but reads none of pip's
# settings, such as a mirror.
install_packages() {
    interpreter=$1/bin/python
    shift
    command -v uv >/dev/null && uv pip install --quiet --python "$interpreter" "$@" && return
    "$interpreter" -m pip install --quiet --disable-pip-version-check "$@"
}

# make_venv FOLDER SET...: installs scripts/requirements-SET.txt for each set.
make_venv() {
    venv=$1
    shift
    if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
        base=$(base_python)
        "$base" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
            die "$base is not Python 3.10 or newer; set PYTHON to one that is"
        "$base" -m venv --clear "$venv"
    fi
    for set in "$@"; do
        echo "Making sure that $venv has $(paste -s -d ' ' "scripts/requirements-$set.txt")"
        install_packages "$venv" -r "scripts/requirements-$set.txt"
    done
}
