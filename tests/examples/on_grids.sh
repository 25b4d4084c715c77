#!/usr/bin/env bash
# Sourced by the tests of the examples on grids, whose first argument is the program.
set -euo pipefail
# The grids are too small for a second thread, which only spins when tests run side by side.
export LC_ALL=C OMP_NUM_THREADS=1
program=$(realpath "$1")
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
cd "$folder"

fail() { printf 'expected %s, but got:\n%s\n' "$1" "$output" >&2 && exit 1; }
run() { output=$("$program" --device cpu "$@" 2>&1); }
# between LABEL LOW HIGH: checks the number that follows the label in the output.
between() {
  sed -n "s/.*$1 *//p" <<<"$output" |
    awk -v low="$2" -v high="$3" '{ found = $1 + 0; exit } END { exit !(found > low && found < high) }' ||
    fail "'$1' between $2 and $3"
}
refuses() {
  run "${@:2}" && fail "a failure"
  [[ $output == *"$1"* ]] || fail "a mention of '$1'"
}
# npy FILE SHAPE HALF...: float16 values, each as four hexadecimal digits.
npy() {
  printf '\223NUMPY\1\0\166\0%-117s\n' "{'descr': '>f2', 'fortran_order': False, 'shape': ($2), }"
  for half in "${@:3}"; do printf '%b' "\\x${half:0:2}\\x${half:2}"; done
} >"$1"
# shellcheck disable=SC2034
readonly one=3c00 two=4000 three=4200 five=4500 nan=7e00 infinity=7c00
