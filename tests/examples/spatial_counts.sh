#!/usr/bin/env bash
# spatial_counts.sh PROGRAM: runs the example as a user would, on drawn counts and on npy files.
# shellcheck source=tests/examples/on_grids.sh
source "$(dirname "$0")/on_grids.sh"

run --size 50 || fail "success"
[[ $output == *$'\nconverged: '* && -s spatial_counts.png ]] || fail "convergence and a picture"
between range 8 18
between scale 0.55 1.1
between interval: 92 98

run --size 50 --family negative-binomial || fail "success"
between size 4 6.5
between interval: 91 98

readonly zero=0000 nine=4880 one_half=3800 minus_one=bc00
npy grid.npy "3, 4" $zero $one $nan $nine $zero $two $five $nine $one $nan $three $nine
run --data grid.npy --picture "a picture.png" --posterior posterior.npy || fail "success"
[[ $output == *"10 counts on a grid of [3, 4]"* && -s "a picture.png" ]] || fail "a picture"
grep -qa "'shape': (2, 3, 4)" posterior.npy || fail "the posterior in posterior.npy"
estimates=$(grep -A3 estimate <<<"$output")

npy marked.npy "3, 4" $zero $one $minus_one $nine $zero $two $five $nine $one $minus_one $three $nine
refuses "pass --missing -1" --data marked.npy
run --data marked.npy --missing -1 || fail "success"
[[ $output == *"$estimates"* ]] || fail "the estimates that NaN gives"

npy fraction.npy "2, 2" $one $two $one_half $three
npy empty.npy "2, 2" $zero $zero $nan $zero
refuses "has 0.5 at [1, 0]" --data fraction.npy
refuses "no count above 0" --data empty.npy
refuses "it is the --data file" --data grid.npy --picture ./grid.npy
