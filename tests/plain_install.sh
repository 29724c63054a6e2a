#!/usr/bin/env bash
# The main job, from the built wheel with no extras in a fresh environment. The dev extra can hide a missing dependency.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"  # so that nothing is imported from the source
unset PYTHONPATH

uv=$root/.venv/bin/uv
"$uv" venv --quiet --python "$root/.venv/bin/python" venv
"$uv" build --quiet --python venv --wheel --out-dir . "$root"
"$uv" pip install --quiet --python venv --constraint "$root/constraints.txt" llama_export-*.whl
PATH=$work/venv/bin:$PATH

llama-export export "$MODEL" -o cpu --target cpu --max-context 64
llama-export verify cpu --new-tokens 2 --require checkpoint
llama-export run cpu "What is the capital of France?" --temperature 0 --max-new-tokens 12 | grep Paris
llama-export package cpu -o package
llama-export export "$MODEL" -o tensorrt --target tensorrt --gpu 8.9 --max-context 64
