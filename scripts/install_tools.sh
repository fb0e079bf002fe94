#!/bin/sh
# Puts the programs that the integration tests drive in DIR/bin, from conda-forge, unless they are on PATH already.
set -eu
directory=$1

missing=""
for program in grpcurl; do
    command -v "$program" >/dev/null || [ -x "$directory/bin/$program" ] || missing="$missing $program"
done

if [ -n "$missing" ]; then
    installer=$(command -v micromamba || command -v mamba || command -v conda) || {
        echo "the integration tests need:$missing. Install them, or micromamba, which can fetch them." >&2
        exit 1
    }
    rm -rf "$directory"
    # shellcheck disable=SC2086
    "$installer" create --yes --quiet --prefix "$PWD/$directory" --override-channels --channel conda-forge $missing
fi
mkdir -p "$directory"
