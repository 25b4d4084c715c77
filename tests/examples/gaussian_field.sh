#!/usr/bin/env bash
# gaussian_field.sh PROGRAM: runs the example as a user would, on a drawn field and on npy files.
# shellcheck source=tests/examples/on_grids.sh
source "$(dirname "$0")/on_grids.sh"

run --size 80 --steps 25 || fail "success"
between smoothness 12 21
between scale 1.5 2.6
between noise 0.45 0.55
between interval: 93 97
# The signature, and then the width and height of three panels of 400 pixels, with their text.
[[ $(od -An -tx1 -N24 -w24 gaussian_field.png) == " 89 50 4e 47"*" 00 00 04 f0 00 00 01 e8" ]] ||
  fail "a PNG of 1264 by 488"

run --size 80 --steps 3 || fail "success"
[[ $output == *"still rising"* ]] || fail "a warning"

npy grid.npy "2, 3" $one $nan $two $three $five $nan
run --data grid.npy --steps 1 --picture "a picture.png" --posterior posterior.npy || fail "success"
[[ $output == *"4 observations on a grid of [2, 3]"* && -s "a picture.png" ]] || fail "a picture"
grep -qa "'shape': (2, 2, 3)" posterior.npy || fail "the posterior in posterior.npy"
# The density of these observations at the starting parameters, from their dense covariance.
between log-likelihood -10.148 -10.146

# With its no-data value declared, a grid gives what it does with NaN, and so does a band of it.
readonly marker=e3ce # -999
npy marked.npy "1, 2, 3" $one $marker $two $three $five $marker
refuses "has -999 in 2 of its cells" --data marked.npy
[[ $output == *"pass --missing -999,"* ]] || fail "the option to pass"
run --data marked.npy --steps 1 --missing -999 || fail "success"
between log-likelihood -10.148 -10.146
run --data marked.npy --steps 1 --missing nan || fail "success"
[[ $output == *"6 observations"* ]] || fail "the value as a measurement"
npy zeros.npy "2, 3" 0000 5c00 5c04 5c08 5c10 0000
refuses "has 0 in 2 of its cells" --data zeros.npy

npy line.npy "2," $one $two
npy wild.npy "2, 2" $one $two $infinity $nan
npy flat.npy "2, 2" $one $one $nan $nan
refuses "float16 [2]" --data line.npy
refuses "infinity at [1, 0]" --data wild.npy
refuses "two observations that differ" --data flat.npy
refuses "absent.npy" --data absent.npy
refuses "cannot write absent/a.png" --picture absent/a.png
refuses "it is the --data file" --data grid.npy --posterior ./grid.npy
refuses "both name" --picture a --posterior ./a
