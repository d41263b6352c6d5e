#!/usr/bin/env bash
# Installs rlkit as users do, each way in a new venv, and trains from another folder.
#   check_installs.sh wheel|git [PYTHON]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp --directory)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
# Only the modules that are used get compiled, and each only once.
unset PYTHONDONTWRITEBYTECODE

"${2:-python3}" -m venv venv
# Only torch is held, to the tested release. The rest resolves as it would for a user.
grep '^torch==' "$root/constraints.txt" >held.txt
install() { venv/bin/pip install --quiet --no-compile --constraint held.txt "$@"; }
rlkit() { venv/bin/rlkit "$@" >>log.txt 2>&1 || { cat log.txt; return 1; }; }
refused() { venv/bin/rlkit "$@" 2>said.txt && return 1; [ $? = 2 ] && grep -q "pip install" said.txt; }
short=(--set eval_episodes=2 --set env.max_episode_steps=50)

# A user's own folders of these names must change nothing.
for name in envs agents experiments cli; do
    mkdir $name && echo "raise SystemExit('imported the user folder $name')" >$name/__init__.py
done
export PYTHONPATH=$scratch

if [ "$1" = wheel ]; then
    install "$root"/build/dist/*.whl
    refused train crane-gail
    refused train crane-bc
    rlkit train crane-ppo --steps 1 "${short[@]}" --out ppo
    rlkit render ppo --out ppo.gif
    rlkit reproduce warehouse --quick --workers 1
else
    install "rlkit-lab @ git+file://localhost$root"
fi
# As the refusal says to.
install --no-deps imitation==1.0.1
rlkit train crane-bc "${short[@]}" --set cloning.epochs=1
rlkit train crane-gail --steps 1 "${short[@]}" --out gail
rlkit resume gail --steps 20000
rlkit eval gail --episodes 2
echo "The $1 install works on $(venv/bin/python --version)."
