#!/usr/bin/env bash
# Sets up a local venv if need be, then runs one command in it, from the root of the checkout.
set -euo pipefail

usage() {
    cat <<'END'
usage: launch/run.sh COMMAND [ARGS]

  demo [--device DEVICE]         launch/demo.py under torchrun
  test [PYTEST ARGS]             the tests; -m "" adds the slow ones, --device cuda uses NCCL
  test --torchrun [PYTEST ARGS]  the distributed tests, on torchrun's ranks
  bench [NAMES] [--update-docs]  the benchmarks, or the named ones; --help lists them
  fuzz [ARGS]                    launch/fuzz.py
  gpu [ARGS]                     every check that needs a GPU, and a report
  sweep [ARGS]                   launch/sweep.py: every op of PyTorch's OpInfo table
  lint                           ruff and mypy
  python [ARGS]                  the venv's Python

  DEVICE         cpu, cuda (a GPU for each rank) or cuda:0 (all ranks on that GPU)
  TORCH_VERSION  the torch release (default 2.13.0); each has its own .venv-<version>
  PYTHON         the Python that makes the venv (default python3; 3.11 or newer)
  NPROC          torchrun's ranks on this node (default 2)
  TORCHRUN_ARGS  torchrun's rendezvous options, to span nodes (default: loopback only)
END
}

cd "$(dirname "${BASH_SOURCE[0]}")/.."
default_torch=2.13.0
torch=${TORCH_VERSION:-$default_torch}
pins=launch/requirements.txt
venv=$PWD/.venv-$torch
python=$venv/bin/python

set_up() {
    # The path is part of the stamp because a venv does not survive being moved.
    local stamp base=${PYTHON:-python3}
    stamp=$(echo "$venv"; cat "$pins")
    [[ -x $python && -f $venv/stamp && $(<"$venv/stamp") == "$stamp" ]] && return

    if ! "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "Python 3.11 or newer is needed; name one with PYTHON=..." >&2
        exit 1
    fi
    echo "Installing torch $torch and the pinned tools into $venv"
    rm -f "$venv/stamp"
    "$base" -m venv "$venv"
    local install=("$python" -m pip install --quiet)
    if [[ $torch != "$default_torch" ]]; then
        "${install[@]}" --constraint "$pins" uv
        install=("$python" -m uv pip install --quiet --compile-bytecode --python "$python")
    fi
    "${install[@]}" "torch==$torch" --requirement "$pins"
    "${install[@]}" --no-deps --no-build-isolation --editable .
    echo "$stamp" >"$venv/stamp"
}

torchrun() {
    local launcher=(-P launch/loopback.py)
    if [[ -n ${TORCHRUN_ARGS:-} ]]; then
        read -ra launcher <<<"-m torch.distributed.run $TORCHRUN_ARGS"
    fi
    exec "$python" "${launcher[@]}" --nproc-per-node="${NPROC:-2}" "$@"
}

run_demo() { torchrun launch/demo.py "$@"; }
run_bench() { exec "$python" launch/benchmark.py "$@"; }
run_fuzz() { exec "$python" launch/fuzz.py "$@"; }
run_gpu() { exec "$python" launch/gpu_report.py "$@"; }
run_sweep() { exec "$python" launch/sweep.py "$@"; }
run_python() { exec "$python" "$@"; }

run_test() {
    local arg args=() launched=false workers=2
    for arg in "$@"; do
        case $arg in
            --torchrun) launched=true; continue ;;
            cuda | cuda:* | --device=cuda*) workers=0 ;;  # Two workers' ranks would share the same GPUs.
        esac
        args+=("$arg")
    done
    if $launched; then
        # Every rank must collect the same tests in the same order.
        PYTHONHASHSEED=0 torchrun -m pytest -p no:cacheprovider ${args[@]+"${args[@]}"}
    fi
    exec "$python" -m pytest -n "$workers" -m "not slow" "$@"
}

run_lint() {
    "$python" -m ruff check .
    "$python" -m ruff format --check .
    "$python" -m mypy
}

case ${1:-} in
    demo | test | bench | fuzz | gpu | sweep | lint | python)
        set_up >&2
        "run_$1" "${@:2}"
        ;;
    -h | --help) usage ;;
    *) usage >&2; exit 2 ;;
esac
