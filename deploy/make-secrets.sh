#!/usr/bin/env bash
# Makes the passwords that compose and Kubernetes need: .env, and secrets/ beside it.
# Usage: make-secrets.sh RUN [--gateway]
# It keeps those that exist, so repeat it for another run's name, and after upgrading mqrl.
set -euo pipefail
cd "$(dirname "$0")"

run=${1:-}
if [[ ! $run =~ ^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$ || ! ${2:-} =~ ^(--gateway)?$ || $# -gt 2 ]]; then
    echo "usage: $0 RUN [--gateway], with up to 64 letters, digits and . _ - in the run's name" >&2
    exit 2
fi
if [ -n "${2:-}" ] && ! command -v mqrl >/dev/null; then
    echo "mqrl makes the gateway's keys, and is not on PATH. Run: source .venv/bin/activate" >&2
    exit 2
fi

umask 077
mkdir -p secrets
touch .env
chmod go= secrets .env

keep_or_add() { grep -q "^$1=" .env || echo "$1=$2" >>.env; }

kept=$(grep -v '^RUN_NAME=' .env || true)
printf '%s\n' "RUN_NAME=$run" ${kept:+"$kept"} >.env
for name in S3_ACCESS_KEY S3_SECRET_KEY GRAFANA_PASSWORD; do
    password=$(openssl rand -hex 24)
    keep_or_add "$name" "$password"
done

while read -r _ user switch rights; do
    if [ "$switch" = on ]; then
        name=$(echo "${user}_REDIS" | tr '[:lower:]' '[:upper:]')
        password=$(openssl rand -hex 24)
        keep_or_add "$name" "redis://$user:$password@valkey:6379"
        password=$(sed -n "s|^$name=[^:]*://[^:]*:\([^@]*\)@.*|\1|p" .env)
        if [ -z "$password" ]; then
            echo "$name in $PWD/.env has no password. Delete that line to get a new one." >&2
            exit 2
        fi
        rights+=" #$(printf %s "$password" | openssl dgst -sha256 -r | cut -c1-64)"
    fi
    echo "user $user $switch $rights"
done < <(sed "s/{RUN}/{$run}/g" redis/users.acl) >secrets/users.acl.new
mv secrets/users.acl.new secrets/users.acl

# Containers read these files as other users. On this machine, the folder keeps others out.
chmod a+r secrets/users.acl
if [ -n "${2:-}" ]; then
    [ -e secrets/gateway/gateway.secret ] || mqrl keys secrets/gateway client
    chmod a+r secrets/gateway/gateway.secret secrets/gateway/*.allowed
fi
echo "The passwords of the run '$run' are in $PWD/.env."
