#!/bin/sh
# Puts the programs that the integration tests drive in DIR/bin, unless they are on PATH already.
set -eu
directory=$1

rm -rf "$directory"

missing=""
for program in grpcurl kustomize; do
    command -v "$program" >/dev/null || missing="$missing $program"
done

if [ -n "$missing" ]; then
    installer=$(command -v micromamba || command -v mamba || command -v conda) || {
        echo "the integration tests need:$missing. Install them, or micromamba, which can fetch them." >&2
        exit 1
    }
    # shellcheck disable=SC2086
    "$installer" create --yes --quiet --prefix "$PWD/$directory" --override-channels --channel conda-forge $missing
fi
mkdir -p "$directory/bin"

# conda-forge's Prometheus has no promtool. Debian's is only unpacked, since installing it would start a server.
if ! { command -v prometheus && command -v promtool; } >/dev/null; then
    cd "$directory"
    apt-get download prometheus || { apt-get update && apt-get download prometheus; } || {
        echo "the integration tests need prometheus and promtool on PATH." >&2
        exit 1
    }
    # Later releases of Debian keep promtool in a package of its own.
    if apt-cache show promtool 2>/dev/null | grep -q '^Package: promtool$'; then
        apt-get download promtool
    fi
    for package in ./*.deb; do
        dpkg-deb --extract "$package" debian
    done
    mv debian/usr/bin/prometheus debian/usr/bin/promtool bin/
    rm -r debian ./*.deb
fi
