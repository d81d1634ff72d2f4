#!/usr/bin/env bash
# Runs a Windows Python with this checkout under Wine: wine.sh FOLDER ARGUMENTS...
# The first call installs it into FOLDER, which takes wine, micromamba and binutils.
set -euo pipefail
project=$(cd "$(dirname "$0")/../.." && pwd)
home=$(mkdir -p "$1" && cd "$1" && pwd)
shift

as_windows_path() { echo "Z:${1//\//\\}"; }

export WINEPREFIX=$home/prefix WINEDEBUG=-all LC_ALL=C.UTF-8 OMP_NUM_THREADS=1
# Wine 8 lacks parts of WMI, of the C runtime and of the NUMA calls. So Python's own copies are used, or none.
runtimes=ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait,vcomp140,concrt140
export WINEDLLOVERRIDES="$runtimes=n,b;mscoree,mshtml,wbemprox,winedbg.exe=" KMP_AFFINITY=disabled

install_packages() {
  "$project/.venv/bin/pip" install --quiet --no-compile --target "$home/python/Lib/site-packages" \
    --platform win_amd64 --python-version 3.12 --only-binary=:all: --constraint "$project/constraints.txt" "$@"
}

install() {
  for program in wine micromamba ld; do
    command -v $program > /dev/null || { echo "This test needs $program. See docs/architecture.md." >&2; exit 1; }
  done
  rm -rf "$home/python"
  CONDA_OVERRIDE_WIN=10 micromamba create --yes --quiet --prefix "$home/python" --platform win-64 \
    --channel conda-forge --override-channels python=3.12
  # pip would resolve these two packages' dependencies as for Linux, and ask for CUDA's libraries.
  install_packages --no-deps torch accelerate
  install_packages av colorama datasets draccus einops filelock gymnasium huggingface_hub jinja2 matplotlib networkx \
    numpy onnx onnxruntime onnxscript pillow platformdirs psutil pyarrow pyyaml rich safetensors sympy tzdata xxhash
  wine wineboot --init
  wine winecfg -v win10
  # Stand-ins for two more things that Wine 8 lacks: safetensors' source of random numbers, and CopyFile2.
  printf '%s\n' 'LIBRARY bcryptprimitives.dll' EXPORTS 'ProcessPrng=advapi32.SystemFunction036' > "$home/random.def"
  ld -m i386pep --shared -e 0 -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll" "$home/random.def"
  printf '%s\n' 'import _winapi' 'del _winapi.CopyFile2' > "$home/python/Lib/site-packages/sitecustomize.py"
  # Without the Hub cache's links, which Wine does not follow.
  hub=$("$project/.venv/bin/python" -c 'from huggingface_hub import constants; print(constants.HF_HUB_CACHE)')
  mkdir -p "$home/hub"
  cp -rL "$hub/models--timm--resnet18.a1_in1k" "$home/hub"
  touch "$home/.installed"
}

[ -e "$home/.installed" ] || install

unset PYTHONDONTWRITEBYTECODE
PYTHONPATH=$(as_windows_path "$project/src")
PYTHONPYCACHEPREFIX=$(as_windows_path "$home/bytecode")
HF_HUB_CACHE=$(as_windows_path "$home/hub")
export PYTHONPATH PYTHONPYCACHEPREFIX HF_HUB_CACHE HF_HUB_OFFLINE=1
# Wine's services start first, or they would keep the pipe open. Python needs pipes as its streams.
wine cmd /c exit < /dev/null > /dev/null 2>&1
true | wine "$home/python/python.exe" "$@" 2>&1 | cat
