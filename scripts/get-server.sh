#!/usr/bin/env bash
# Puts one program in .venv/servers/bin, without root and without starting a system service.
# Usage: get-server.sh KIND, with a kind from the list below
set -euo pipefail
cd "$(dirname "$0")/.."

kind=${1:-}
servers=$PWD/.venv/servers
prefix=$servers/$kind
log=$servers/$kind.log

from_conda() {
    local tool
    tool=$(command -v micromamba || command -v mamba || command -v conda) || return 1
    rm -rf "$prefix"
    "$tool" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@" &&
        { [ "$kind" = onnxruntime ] || ln -sf "../$kind/bin/$program" "$target"; }
}

# Unpacks the packages instead of installing them, because installing redis-server starts a service.
from_apt() {
    local path=$1 packages=("${@:2}")
    command -v apt-get || return 1
    rm -rf "$prefix"
    local work=$prefix/apt missing deb
    mkdir -p "$work/lists/partial" "$work/cache"
    local apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o Debug::NoLocking=1)
    "${apt[@]}" update || true # one broken source need not hide the others
    missing=$("${apt[@]}" install --simulate --no-install-recommends "${packages[@]}" | awk '/^Inst/ {print $2}')
    # shellcheck disable=SC2086
    (cd "$work" && "${apt[@]}" download "${packages[@]}" $missing) || return 1
    for deb in "$work"/*.deb; do
        dpkg-deb --extract "$deb" "$prefix" || return 1
    done
    rm -rf "$work"

    # Debian ships Redis as one binary, which takes its role from the name it is called by.
    [ "$kind" != redis ] || ln -s redis-check-rdb "$prefix/$path"
    # Before Debian 13, some programs are in /bin.
    [ -e "$prefix/$path" ] || path=${path#usr/}
    local libraries
    libraries=$(printf '%s:' "$prefix"/usr/lib/*-linux-*)
    printf '#!/usr/bin/env bash\nLD_LIBRARY_PATH=%q exec %q "$@"\n' \
        "${libraries%:}" "$prefix/$path" >"$target"
    chmod +x "$target"
}

from_machine() {
    local found
    found=$(PATH=$PATH:/usr/sbin:/sbin command -v "$program") && ln -sf "$found" "$target"
}

from_brew() {
    command -v brew && brew install "$kind" && ln -sf "$(brew --prefix "$kind")/bin/$program" "$target"
}

works() {
    local version
    [ "$kind" != onnxruntime ] || { [ -d "$prefix/include/onnxruntime" ]; return; }
    version=$("$target" "$ask" 2>/dev/null) || return 1
    [[ $program != *-server ]] || { [[ $version =~ v=([0-9]+) ]] && ((BASH_REMATCH[1] >= 7)); }
}

ask=--version
case $kind in
    # apt comes first because Debian's Redis is the oldest that mqrl supports, so the one worth testing.
    redis) program=redis-server sources=("from_apt usr/bin/redis-server redis-tools" "from_conda redis-server" from_brew) ;;
    valkey) program=valkey-server sources=("from_conda valkey-server") ;;
    minio) program=minio sources=("from_conda minio-server" from_brew) ;;
    seaweedfs) program=weed ask=version sources=("from_conda seaweedfs") ;;
    prometheus) program=prometheus sources=("from_conda prometheus") ;;
    kubernetes) program=kube-apiserver sources=("from_conda kubernetes-server kubernetes-client etcd") ;;
    compose) program=docker-compose ask=version sources=("from_conda docker-compose") ;;
    bubblewrap) program=bwrap sources=("from_conda bubblewrap") ;;
    iproute2) program=ip ask=-V sources=(from_machine "from_apt usr/bin/ip iproute2") ;;
    # Its other programs stay under the prefix, where tests/deploy/slurm.py finds them.
    slurm) program=mungekey sources=("from_apt usr/sbin/mungekey munge slurmctld slurmd slurm-client slurm-wlm-basic-plugins") ;;
    # For the headers and the library, which stay under the prefix. The program only shows that it is there.
    zeromq) program=curve_keygen sources=("from_conda zeromq") ;;
    # Headers and a library, with no program.
    onnxruntime) program=libonnxruntime sources=("from_conda onnxruntime-cpp=*=*_cpu") ;;
    *) echo "usage: $0 redis|valkey|minio|seaweedfs|prometheus|kubernetes|compose|bubblewrap|iproute2|slurm|zeromq|onnxruntime" >&2 && exit 2 ;;
esac
# Where apt exists, set-up should go on to its Redis instead of having brew install anything.
[ "$kind" = valkey ] && ! command -v apt-get >/dev/null && sources+=(from_brew)
target=$servers/bin/$program

works && exit 0
echo "Getting $program."
mkdir -p "$servers/bin"
: >"$log"
for source in "${sources[@]}"; do
    rm -f "$target"
    $source >>"$log" 2>&1 && works && exit 0
done
rm -f "$target"
tail -n 5 "$log" >&2
echo "Could not get $program with this machine's package managers; micromamba can get it." >&2
exit 1
