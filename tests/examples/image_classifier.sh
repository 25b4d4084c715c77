#!/usr/bin/env bash
# image_classifier.sh PROGRAM: runs the example as a user would, on a few made-up images.
set -euo pipefail
program=$1
data=$(mktemp -d)
trap 'rm -r "$data"' EXIT

# Ten black images of class 0, and ten white ones of class 1.
ten_each() { head -c "$1" /dev/zero && head -c "$1" /dev/zero | tr '\0' "$2"; }
for split in train t10k; do
  { printf '\0\0\10\3\0\0\0\24\0\0\0\34\0\0\0\34' && ten_each 7840 '\377'; } \
    >"$data/$split-images-idx3-ubyte"
  { printf '\0\0\10\1\0\0\0\24' && ten_each 10 '\1'; } | gzip >"$data/$split-labels-idx1-ubyte.gz"
done

fail() { printf 'expected %s, but got:\n%s\n' "$1" "$output" >&2 && exit 1; }
refuses() {
  output=$("$program" --device cpu --data "$data" "${@:2}" 2>&1) && fail "a failure"
  [[ $output == *"$1"* ]] || fail "a mention of '$1'"
}

output=$("$program" --device cpu --data "$data" --epochs 30 --seed 2)
[[ $output == *"epoch 30/30"*loss*images/s$'\ntest accuracy 1.0000' ]] || fail "full accuracy"
[[ $output != *$'\r'* ]] || fail "plain lines"

"$(dirname "$0")/resumes.sh" "$program" --device cpu --data "$data" --epochs 8

# As EMNIST and Kaggle name the files, with 27 classes and images of 14 by 56.
other=$data/other
mkdir -p "$other/train-images-idx3-ubyte"
for prefix in train emnist-letters-test; do
  { printf '\0\0\10\3\0\0\0\24\0\0\0\16\0\0\0\70' && ten_each 7840 '\377'; } \
    >"$other/$prefix-images.idx3-ubyte"
  { printf '\0\0\10\1\0\0\0\24' && ten_each 10 '\32'; } >"$other/$prefix-labels.idx1-ubyte"
done
output=$("$program" --device cpu --data "$other" --epochs 30 --seed 2)
[[ $output == *$'\ntest accuracy 1.0000' ]] || fail "full accuracy"
cp "$data"/t10k-* "$other"
output=$("$program" --device cpu --data "$other" 2>&1) && fail "a failure"
[[ $output == *"[14, 56], but test images of [28, 28]"* ]] || fail "both sizes"
rm -r "$other"

refuses "is not in safetensors format" --checkpoint "$data/train-images-idx3-ubyte"
refuses "--epochs" --epochs 0
truncate -s 1000 "$data/t10k-images-idx3-ubyte"
refuses "has 984 bytes of data"
truncate -s 20 "$data/train-labels-idx1-ubyte.gz"
refuses "train-labels-idx1-ubyte.gz: unexpected end of file"
rm "$data"/*
refuses "dataset-fashion-mnist"
