#!/usr/bin/env bash
# Gets a program that the tests use, if it can. Where it cannot, those tests skip.
#   get-program.sh PROGRAM CONDA_FORGE_PACKAGE DEBIAN_PACKAGE
set -uo pipefail
program=$1 conda_package=$2 debian_package=$3
command -v "$program" >/dev/null && exit

# conda-forge first: it needs no root, and changes nothing outside the checkout.
for conda in micromamba mamba conda; do
  if [ -n "$conda_package" ] && command -v $conda >/dev/null; then
    $conda create --yes --quiet --prefix "$PWD/.tools/$program" --override-channels -c conda-forge "$conda_package" && exit
  fi
done
if [ -n "$debian_package" ] && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
  apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$debian_package" >/dev/null && exit
fi
echo "$program is not installed, and neither conda-forge nor apt could supply it; the tests that need it will skip." >&2
