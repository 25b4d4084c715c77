#!/usr/bin/env bash
# Plants one breach at a time in a copy of the sources, and expects tools/check-layers to name it.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -r "$root"/{core,autograd,ops,transforms,io,train,debug,cuda,testing,examples,bench,docs} \
  "$root"/{spool.h,README.md} "$copy"
"$root/tools/check-layers" "$copy"

# refuses FILE LINE MESSAGE
refuses() {
  local output
  mkdir -p "$(dirname "$copy/$1")"
  echo "$2" >"$copy/$1"
  if output=$("$root/tools/check-layers" "$copy" 2>&1) || [[ $output != *"$3"* ]]; then
    echo "expected \"$3\" for \"$2\" in $1, but got: $output" >&2
    exit 1
  fi
  rm "$copy/$1"
}

refuses core/new.cpp '#include <spool/autograd/op.h>' 'core/ may include only'
refuses cuda/pool/new.cu '#include <spool/train/state.h>' 'cuda/ may include only'
refuses io/new.cpp '#include "../train/state.h"' 'a quoted path'
refuses ops/matmul/new.cpp '#include <spool/ops/recurrent/recurrent.h>' 'ops/matmul/ may include'
refuses ops/shape/new.cpp '#include <spool/ops/softmax/softmax.h>' 'ops/shape/ may include'
refuses ops/ctc/cpu/new.cpp '#include <spool/ops/sparse/cpu/loops.h>' "another family's cpu/"
refuses ops/pool/new.cpp '#include <spool/ops/pool/cpu/spans.h>' 'private to that folder'
refuses ops/pool/new.h '#include <spool/ops/pool/detail/kernels.h>' 'private to the library'
refuses examples/new.cpp '#include <spool/core/cpu/parallel.h>' 'private to the library'
refuses ops/pool/new.cpp 'const OpScope scope("pool");' 'only apply'
refuses ops/fft/fft.cpp '' 'no place in the order'
